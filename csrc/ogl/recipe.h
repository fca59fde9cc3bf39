// The small arithmetic between the passes over a slot. Shared by the CPU and CUDA.
//
//   begin → measure → plan_refinement → (measure again) → plan_finish → finish
//
// Measuring takes dot products with the rows B. Finishing applies the recipe to each column.
#pragma once

#include "ogl/descriptors.h"
#include "ogl/secular.h"

namespace ogl {

// These three are also in ogl_ext/kernels/twin.py.
constexpr double kSmallestNorm = 1e-30;
constexpr double kLargestNorm = 1e36;
constexpr double kResidualFloor = 1e-6;  // a smaller share of a gradient is rounding noise

// One row, in turn, is made orthonormal again every so many updates. That bounds the drift.
constexpr int kRepairPeriod = 16;

// The vectors that are measured: the weight update, the gradient, and the row under repair.
enum Lane { kUpdate, kGradient, kRepair };

// One measurement: the squared norms of the first two lanes, then each lane's dot products.
struct Sums {
  double* values;
  int capacity;

  static constexpr OGL_HOST_TOO int count(int capacity) { return 2 + 3 * capacity; }
  OGL_SHARED double& square(int lane) const { return values[lane]; }
  OGL_SHARED double* dots(int lane) const { return values + 2 + lane * capacity; }
};

struct Recipe {
  int rows[2];  // of the effective and of the learning basis; 0 where that lane is off
  int in_effect;
  int repaired_row;  // or -1
  bool learns;
  bool refined[2];
  int changed_begin, changed_end;
  double gradient_square;
  float gain;
  float first[2][kMaxRank];  // a refined lane x starts with x -= firstᵀB
  float last[3][kMaxRank];   // then x -= lastᵀB, with the gradient times `gain` beforehand
  float spread[kMaxRank];    // and each changed row r loses spread[r] times that gradient lane

  OGL_SHARED bool refines() const { return refined[kUpdate] || refined[kGradient]; }
};

constexpr OGL_HOST_TOO int scratch_doubles(int capacity) {
  return padded(capacity + 1) * (5 + 2 * (capacity + 1));
}

// Counts are clamped because Python can write to them, and they bound every loop.
OGL_SHARED int clamped(int count, int most) { return larger(0, smaller(count, most)); }

template <typename Team>
OGL_SHARED void begin(const Team& team, const Context& context, const Slot& slot, int index,
                      Recipe& recipe) {
  team.once([&] {
    const Counts effective = context.effective.counts[index];
    const Counts learning = context.learning.counts[index];
    const int effective_rows = clamped(effective.tracked, slot.capacity);
    recipe.in_effect =
        context.mode == Mode::kLearn ? 0 : clamped(effective.in_effect, effective_rows);
    recipe.rows[kUpdate] = recipe.in_effect > 0 ? effective_rows : 0;
    recipe.learns = context.mode != Mode::kProject;
    recipe.rows[kGradient] = recipe.learns ? clamped(learning.tracked, slot.capacity) : 0;
    const int turn = learning.cycle / kRepairPeriod;
    const bool due = learning.cycle % kRepairPeriod == kRepairPeriod - 1;
    recipe.repaired_row = due && turn < recipe.rows[kGradient] ? turn : -1;
    recipe.refined[kUpdate] = recipe.refined[kGradient] = false;
    recipe.changed_begin = recipe.changed_end = 0;
    recipe.gain = 0;
  });
}

// out[i] = rotation[i] · in, for the first `count` singular directions.
template <typename Team>
OGL_SHARED void rotate(const Team& team, const double* rotation, int capacity, int count, int rows,
                       const double* in, double* out) {
  team.each(count, [&](int i) {
    double sum = 0;
    OGL_SIMD(reduction(+ : sum))
    for (int j = 0; j < rows; ++j) sum += rotation[i * capacity + j] * in[j];
    out[i] = sum;
  });
}

// Sets the coefficients that remove the directions in effect, and only those, from the update.
template <typename Team>
OGL_SHARED void plan_projection(const Team& team, const Context& context, const Slot& slot,
                                const Sums& sums, Recipe& recipe, double* scratch) {
  const int rows = recipe.rows[kUpdate], in_effect = recipe.in_effect;
  const double* dots = sums.dots(kUpdate);
  if (in_effect >= rows) {
    team.each(rows, [&](int j) { recipe.last[kUpdate][j] = static_cast<float>(dots[j]); });
    return;
  }
  const double* rotation = context.effective.spectra + slot.spectrum_at + slot.capacity;
  rotate(team, rotation, slot.capacity, in_effect, rows, dots, scratch);
  team.each(rows, [&](int j) {
    double sum = 0;
    for (int i = 0; i < in_effect; ++i) sum += rotation[i * slot.capacity + j] * scratch[i];
    recipe.last[kUpdate][j] = static_cast<float>(sum);
  });
}

// When most of a vector is inside the basis, rounding spoils what one subtraction leaves. Such a
// lane is refined: measured again after that subtraction.
template <typename Team>
OGL_SHARED void plan_refinement(const Team& team, const Context& context, const Slot& slot,
                                const Sums& sums, Recipe& recipe, double* scratch) {
  plan_projection(team, context, slot, sums, recipe, scratch);
  team.once([&] {
    constexpr double kLargest = kLargestNorm * kLargestNorm;
    const double square = recipe.gradient_square = sums.square(kGradient);
    if (!(sums.square(kUpdate) < kLargest)) recipe.rows[kUpdate] = 0;
    if (!(kSmallestNorm * kSmallestNorm < square && square < kLargest)) {
      recipe.learns = false;
      recipe.rows[kGradient] = 0;
      recipe.repaired_row = -1;
    }
    double update_inside = 0, gradient_inside = 0;
    for (int j = 0; j < recipe.rows[kUpdate]; ++j) {
      recipe.first[kUpdate][j] = recipe.last[kUpdate][j];
      update_inside += recipe.last[kUpdate][j] * sums.dots(kUpdate)[j];
    }
    for (int j = 0; j < recipe.rows[kGradient]; ++j) {
      const double dot = sums.dots(kGradient)[j];
      recipe.first[kGradient][j] = static_cast<float>(dot);
      gradient_inside += dot * dot;
    }
    recipe.refined[kUpdate] = update_inside > 0.98 * sums.square(kUpdate);
    // The residual joins the basis, where errors would build up: so its bar is lower.
    recipe.refined[kGradient] = gradient_inside > 0.25 * square;
  });
}

// rotated = vectors · [rotation 0; 0 1]: the new singular directions, in terms of B and the
// residual.
template <typename Team>
OGL_SHARED void compose(const Team& team, const Eigenproblem& problem, const double* rotation,
                        int capacity, int rows, double* rotated) {
  const int stride = padded(problem.n);
  team.each_row(problem.n, [&](int i, int first, int step) {
    const double* vector = problem.vectors + i * stride;
    double* __restrict__ out = rotated + i * stride;
    for (int j = first; j < problem.n; j += step) out[j] = j < rows ? 0 : vector[j];
    int l = 0;
    for (; l + 4 <= rows; l += 4) {
      const double* in = rotation + l * capacity;
      const double a = vector[l], b = vector[l + 1], c = vector[l + 2], d = vector[l + 3];
      for (int j = first; j < rows; j += step) {
        out[j] +=
            a * in[j] + b * in[capacity + j] + c * in[2 * capacity + j] + d * in[3 * capacity + j];
      }
    }
    for (; l < rows; ++l) {
      for (int j = first; j < rows; j += step) out[j] += vector[l] * rotation[l * capacity + j];
    }
  });
}

// Drops the weakest of rows + 1 directions. One reflection turns it into the last row, so B
// changes by a rank-one term instead of a full rotation. Returns the residual's part in the mirror.
template <typename Team>
OGL_SHARED double drop_weakest(const Team& team, int rows, double* rotated, Recipe& recipe) {
  const int stride = padded(rows + 1);
  double* mirror = rotated + rows * stride;
  team.once([&] { mirror[rows] += copysign(1.0, mirror[rows]); });
  double square = 0;
  for (int j = 0; j <= rows; ++j) square += mirror[j] * mirror[j];
  const double factor = 2 / square;
  team.each(rows, [&](int i) {
    double* direction = rotated + i * stride;
    double along = 0;
    OGL_SIMD(reduction(+ : along))
    for (int j = 0; j <= rows; ++j) along += direction[j] * mirror[j];
    for (int j = 0; j < rows; ++j) direction[j] -= factor * along * mirror[j];
    recipe.spread[i] = static_cast<float>(factor * mirror[i]);
  });
  return mirror[rows];
}

// Updates the slot's energies, rotation and counts, and plans the matching change of B.
template <typename Team>
OGL_SHARED void plan_learning(const Team& team, const Context& context, const Slot& slot, int index,
                              const Sums& sums, Recipe& recipe, double* scratch) {
  const int rows = recipe.rows[kGradient], capacity = slot.capacity, room = padded(capacity + 1);
  double* energies = context.learning.spectra + slot.spectrum_at;
  double* rotation = energies + capacity;
  const double* dots = sums.dots(kGradient);

  double outside = sums.square(kGradient);
  for (int j = 0; j < rows; ++j) outside -= dots[j] * dots[j];
  const bool is_new = outside > kResidualFloor * kResidualFloor * recipe.gradient_square &&
                      outside > 0.25 * sums.square(kGradient);
  const double residual = is_new ? sqrt(outside) : 0;
  const int n = rows + is_new, kept = smaller(n, capacity);
  if (n == 0) return;
  const Eigenproblem problem{
      n, scratch, scratch + room, scratch + 2 * room, scratch + 3 * room, scratch + 5 * room};
  double* inside = scratch + 4 * room;
  double* rotated = problem.vectors + (capacity + 1) * room;

  team.each(n, [&](int j) {
    problem.poles[j] = j < rows ? energies[j] : 0;
    if (j == rows) problem.z[j] = residual;
    if (j < rows)
      inside[j] = dots[j] + (recipe.refined[kGradient] ? recipe.first[kGradient][j] : 0);
  });
  rotate(team, rotation, capacity, rows, rows, inside, problem.z);
  solve(team, problem);
  compose(team, problem, rotation, capacity, rows, rotated);

  const bool drops = n > capacity;
  const double share = drops ? drop_weakest(team, rows, rotated, recipe) : 1;
  const double gain = is_new ? share / residual : 0;
  team.each_row(kept, [&](int i, int first, int step) {
    for (int j = first; j < kept; j += step)
      rotation[i * capacity + j] = rotated[i * padded(n) + j];
  });
  team.each(kept, [&](int j) {
    energies[j] = problem.values[j];
    if (j == rows) return;
    const double mirror = drops ? rotated[rows * padded(n) + j] : 0;
    recipe.last[kGradient][j] = static_cast<float>(gain * dots[j] - mirror);
    const double overlap = sums.dots(kRepair)[j];
    recipe.last[kRepair][j] =
        static_cast<float>(j == recipe.repaired_row ? (overlap - 1) / 2 : overlap);
  });
  team.once([&] {
    recipe.gain = static_cast<float>(gain);
    recipe.changed_begin = drops ? 0 : rows;
    recipe.changed_end = kept;
    if (kept > rows) recipe.spread[rows] = -1;  // an unused row holds zeros
    const double threshold = kRankTolerance * kRankTolerance * problem.values[0];
    int in_effect = 0;
    while (in_effect < smaller(kept, slot.limit) && problem.values[in_effect] > threshold) {
      ++in_effect;
    }
    Counts& counts = context.learning.counts[index];
    const int period = kRepairPeriod * kept;
    counts = {kept, in_effect, (clamped(counts.cycle, period) + 1) % period};
  });
}

template <typename Team>
OGL_SHARED void plan_finish(const Team& team, const Context& context, const Slot& slot, int index,
                            const Sums& sums, Recipe& recipe, double* scratch) {
  if (recipe.refined[kUpdate]) plan_projection(team, context, slot, sums, recipe, scratch);
  if (recipe.learns) plan_learning(team, context, slot, index, sums, recipe, scratch);
}

}  // namespace ogl
