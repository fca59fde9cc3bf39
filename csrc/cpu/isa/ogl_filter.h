// One thread's step of a layer that has a filter.
#pragma once

#include "cpu/isa/ogl_passes.h"
#include "ogl/filter.h"

namespace ogl::cpu::OGL_ISA {

// A matrix with any strides, so that its transpose costs nothing.
struct Strided {
  const float* data;
  int row_step, column_step;
};

// out = keep · out + left · right, for kRows rows and one Value (a float or a vector) of columns.
template <int kRows, typename Value>
OGL_SHARED void multiply_block(Strided left, const float* right, int depth, int width, float keep,
                               float* out) {
  Value sums[kRows] = {}, value;
  for (int r = 0; keep != 0 && r < kRows; ++r) {
    std::memcpy(&value, out + r * width, sizeof value);
    sums[r] = keep * value;
  }
  for (int k = 0; k < depth; ++k) {
    std::memcpy(&value, right + k * width, sizeof value);
    for (int r = 0; r < kRows; ++r) {
      sums[r] += left.data[r * left.row_step + k * left.column_step] * value;
    }
  }
  for (int r = 0; r < kRows; ++r) std::memcpy(out + r * width, &sums[r], sizeof value);
}

template <int kRows>
inline void multiply_rows(Strided left, const float* right, int depth, int width, float keep,
                          float* out) {
  int j = 0;
  for (; j + kLanes <= width; j += kLanes) {
    multiply_block<kRows, Floats>(left, right + j, depth, width, keep, out + j);
  }
  for (; j + 4 <= width; j += 4) {
    multiply_block<kRows, Quad>(left, right + j, depth, width, keep, out + j);
  }
  for (; j < width; ++j) multiply_block<kRows, float>(left, right + j, depth, width, keep, out + j);
}

inline void multiply(Strided left, const float* right, int rows, int depth, int width, float keep,
                     float* out) {
  constexpr int kRows = 8;  // enough independent sums to hide the latency
  for (int r = 0; r < rows;) {
    const int count = rows - r >= kRows ? kRows : 1;
    (count == 1 ? multiply_rows<1> : multiply_rows<kRows>)(left, right, depth, width, keep,
                                                           out + r * width);
    left.data += count * left.row_step;
    r += count;
  }
}

inline void filter_layer(const Job& job, float* workspace) {
  const Filter& filter = job.slot.filter;
  const int size = static_cast<int>(job.slot.size), fan_in = filter.fan_in;
  const int per_group = size / filter.groups, rows = per_group / fan_in, area = fan_in * fan_in;
  float *updates = workspace, *gradients = updates + size, *filtered = gradients + size;
  for_sgd_updates<true>(job, 0, 0, size, [=](int64_t k, int64_t, float gradient, float update) {
    updates[k] = update;
    gradients[k] = gradient;
  });
  const bool learns = is_learnable(exact_square(gradients, size));
  for (int g = 0; g < filter.groups; ++g) {
    multiply({updates + g * per_group, fan_in, 1}, filter.matrix + g * area, rows, fan_in, fan_in,
             0, filtered + g * per_group);
    if (!learns) continue;
    multiply({gradients + g * per_group, 1, fan_in}, gradients + g * per_group, fan_in, rows,
             fan_in, job.context.covariance_decay, filter.covariance + g * area);
  }
  const float gain =
      filter_gain(job.context, exact_square(updates, size), exact_square(filtered, size));
  float* weights = job.segments[0].weight;
  for_elements(job.segments[0], 0, size,
               [=](int64_t k, int64_t offset) { weights[offset] -= gain * filtered[k]; });
}

}  // namespace ogl::cpu::OGL_ISA
