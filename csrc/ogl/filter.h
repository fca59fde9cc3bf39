// The scalar decisions of ogl-filter, for the CPU and CUDA. The twin is optim/layer_filter.py.
#pragma once

#include "ogl/descriptors.h"

namespace ogl {

// A filtered layer's workspace holds its update, its gradient and its filtered update.
constexpr int kFilterArrays = 3;

// Beyond the upper limit, the covariance could overflow.
OGL_SHARED bool is_learnable(double gradient_square) {
  return 0 < gradient_square && gradient_square < 1e34;
}

OGL_SHARED float filter_gain(const Context& context, double update_square, double filtered_square) {
  const double ratio = update_square / filtered_square;
  return context.keeps_norm && ratio < 1e70 ? static_cast<float>(sqrt(ratio)) : 1.0f;
}

}  // namespace ogl
