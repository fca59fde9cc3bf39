// One block's step of a layer that has a filter.
#pragma once

#include "cuda/passes.cuh"
#include "ogl/filter.h"

namespace ogl::cuda {

OGL_SHARED void filter_layer(const Job& job, SharedBuffer& shared, double* squares) {
  const Context& context = job.launch.context;
  const Filter filter = job.slot.filter;
  const int size = static_cast<int>(job.slot.size), fan_in = filter.fan_in;
  const int rows = size / fan_in / filter.groups;
  float* updates = reinterpret_cast<float*>(job.launch.workspace + job.placement().scratch_at);
  float *gradients = updates + size, *filtered = gradients + size;

  const Block block;
  double own[3] = {};
  block.each(size, [&](int i) {
    const Element element = read_element(job, i, gradient_factor(context));
    if (element.momentum != nullptr) *element.momentum = element.velocity;
    updates[i] = element.update;
    gradients[i] = element.gradient;
    own[0] += static_cast<double>(element.update) * element.update;
    own[1] += static_cast<double>(element.gradient) * element.gradient;
  });
  block.each(size, [&](int i) {
    const int row = i / fan_in, column = i % fan_in;
    const float* matrix = filter.matrix + row / rows * fan_in * fan_in + column;
    float sum = 0;
    OGL_UNROLL
    for (int k = 0; k < fan_in; ++k) sum += updates[row * fan_in + k] * matrix[k * fan_in];
    filtered[i] = sum;
    own[2] += static_cast<double>(sum) * sum;
  });
  block_sums(own, shared, squares);

  const float gain = filter_gain(context, squares[0], squares[2]);
  const Segment& segment = job.launch.segments[job.slot.first_segment];
  block.each(size, [&](int i) { segment.weight[memory_offset(segment, i)] -= gain * filtered[i]; });
  if (!is_learnable(squares[1])) return;
  block.each(filter.groups * fan_in * fan_in, [&](int i) {
    const int column = i % fan_in, row = i / fan_in % fan_in;
    const float* group = gradients + i / (fan_in * fan_in) * rows * fan_in;
    float sum = context.covariance_decay * filter.covariance[i];
    OGL_UNROLL
    for (int r = 0; r < rows; ++r) sum += group[r * fan_in + row] * group[r * fan_in + column];
    filter.covariance[i] = sum;
  });
}

}  // namespace ogl::cuda
