// The eigenproblem of diag(poles) + z zᵀ, by its secular equation. Shared by the CPU and CUDA.
//
// A Team is the group of threads that works on one slot. Its calls end with a barrier:
//   each(n, f)       f(i) for every i < n
//   each_row(n, f)   f(i, first, step), where the caller covers columns first, first + step, ...
//   once(f)          f() on one thread, after a barrier too
#pragma once

#include "ogl/descriptors.h"

namespace ogl {

// Vectors are padded to this multiple, so that the loop over poles has no remainder.
constexpr int kPolePadding = 4;

constexpr OGL_HOST_TOO int padded(int n) {
  return (n + kPolePadding - 1) / kPolePadding * kPolePadding;
}

struct Eigenproblem {
  int n;
  double* poles;    // descending and not negative; overwritten
  double* z;        // not all zero; overwritten
  double* weights;  // scratch
  double* values;   // out: descending
  double* vectors;  // out: one per row, with a row stride of padded(n)
};

// The secular function 1 + Σ weight / (pole - x), and its slope from the poles on each side of x.
struct Secular {
  double value, slope_below, slope_above;
};

template <typename Team>
OGL_SHARED Secular evaluate_secular(const Eigenproblem& problem, double origin, double shift) {
  double sum = 0, below = 0, above = 0;
  const int count = padded(problem.n);
  OGL_SIMD(reduction(+ : sum, below, above))
  for (int j = 0; j < count; ++j) {
    const double inverse = 1 / ((problem.poles[j] - origin) - shift);
    const double term = problem.weights[j] * inverse;
    const double slope = term * inverse;
    sum += term;
    below += inverse < 0 ? slope : 0;
    above += inverse < 0 ? 0 : slope;
  }
  return {1 + sum, below, above};
}

// Finds the root just above pole i, and leaves its distance from every pole in row i of `vectors`.
// The root is held as a shift from its nearer pole, so that those distances are accurate.
template <typename Team>
OGL_SHARED void find_root(const Eigenproblem& problem, int i, double total_weight) {
  const double gap = i == 0 ? 2 * total_weight : problem.poles[i - 1] - problem.poles[i];
  double low = 0, high = gap / 2, distance = high;
  Secular f = evaluate_secular<Team>(problem, problem.poles[i], distance);
  const bool from_below = i == 0 || f.value >= 0;
  const double origin = problem.poles[from_below ? i : i - 1];
  const double sign = from_below ? 1 : -1;
  for (int iteration = 0; iteration < 64; ++iteration) {
    const double value = sign * f.value;
    (value > 0 ? high : low) = distance;
    // Model each side as a constant plus one pole, and solve that quadratic.
    const double near = from_below ? f.slope_below : f.slope_above;
    const double far = from_below ? f.slope_above : f.slope_below;
    const double rest = gap - distance;
    const double constant = value + distance * near - rest * far;
    const double near_weight = distance * distance * near, far_weight = rest * rest * far;
    const double others = constant * gap + far_weight;
    const double linear = others + near_weight;
    const double root =
        sqrt((others - near_weight) * (others - near_weight) + 4 * near_weight * far_weight);
    const double next =
        linear > 0 ? 2 * near_weight * gap / (linear + root) : (linear - root) / (2 * constant);
    if (fabs(next - distance) <= 1e-7 * distance) {  // convergence is quadratic
      distance = next;
      break;
    }
    distance = low < next && next < high ? next : low > 0 ? sqrt(low * high) : high / 16;
    if (high - low <= 1e-14 * high) break;
    f = evaluate_secular<Team>(problem, origin, sign * distance);
  }
  problem.values[i] = origin + sign * distance;
  double* distances = problem.vectors + i * padded(problem.n);
  for (int j = 0; j < problem.n; ++j) distances[j] = (problem.poles[j] - origin) - sign * distance;
}

template <typename Team>
OGL_SHARED void solve(const Team& team, const Eigenproblem& problem) {
  const int n = problem.n, stride = padded(n);
  double scale = problem.poles[0];
  for (int j = 0; j < n; ++j) scale += problem.z[j] * problem.z[j];

  // Instead of deflating repeated poles and zero weights, nudge them by far less than float32
  // resolves. Every root then lies strictly between two poles.
  team.once([&] {
    const double inverse = 1 / scale;
    double floor = 0;
    for (int j = n - 1; j >= 0; --j) {
      problem.poles[j] = larger(problem.poles[j] * inverse, floor);
      problem.weights[j] = larger(problem.z[j] * problem.z[j] * inverse, 1e-30);
      floor = problem.poles[j] * (1 + 1e-13) + 1e-30;
    }
    for (int j = n; j < stride; ++j) {
      problem.poles[j] = -1;
      problem.weights[j] = 0;
    }
  });
  team.each(n, [&](int i) {
    double total_weight = 0;
    for (int j = 0; i == 0 && j < n; ++j) total_weight += problem.weights[j];
    find_root<Team>(problem, i, total_weight);
  });
  // Gu and Eisenstat: take the z for which the computed roots are exact. The eigenvectors are
  // then orthogonal however close the roots are.
  team.each(n, [&](int j) {
    double square = -problem.vectors[j * stride + j];
    for (int i = 0; i < n; ++i) {
      if (i != j) square *= problem.vectors[i * stride + j] / (problem.poles[j] - problem.poles[i]);
    }
    problem.z[j] = copysign(sqrt(square), problem.z[j]);
  });
  team.each(n, [&](int i) {
    double* vector = problem.vectors + i * stride;
    double square = 0;
    OGL_SIMD(reduction(+ : square))
    for (int j = 0; j < n; ++j) {
      vector[j] = problem.z[j] / vector[j];
      square += vector[j] * vector[j];
    }
    const double inverse = 1 / sqrt(square);
    for (int j = 0; j < n; ++j) vector[j] *= inverse;
    problem.values[i] *= scale;
  });
}

}  // namespace ogl
