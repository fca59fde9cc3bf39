// The raw-pointer kernels behind the native layers. Their callers check every size.
#pragma once

#include <cstdint>
#include <vector>

#include "cpu/dispatch.h"

namespace ogl::layers {

// Per-channel arrays are this long and end in zeros, so that kernels read whole vectors.
constexpr int padded(int channels) { return (channels + 15) / 16 * 16; }

// A batch of channels-last images. `pitch` exceeds `channels` in a slice of a concatenation.
struct Map {
  float* data = nullptr;
  int64_t batch = 0;
  int height = 0, width = 0, channels = 0;
  int64_t pitch = 0;

  int64_t pixels() const { return int64_t{height} * width; }
  float* at(int64_t image, int64_t pixel) const {
    return data + (image * pixels() + pixel) * pitch;
  }
};

// Stands for `sample_scale[n] * (scale[c] * map + shift[c])`. Batch norm reaches its consumers in
// this form, so that normalised activations are never written out.
struct Term {
  Map map;
  const float* scale = nullptr;
  const float* shift = nullptr;
  const float* sample_scale = nullptr;  // optional
};

enum class Kind {
  kDense,       // an ordinary convolution
  kFactorized,  // a dense 2×2 window of stride 2 that reads its diagonal only
  kDepthwise,
  kSeparable,  // depthwise, then 1×1
  kMaxPool,
  kAveragePool,  // padding does not count
  // These three are element-wise, and have no window.
  kActivation,
  kMean,    // over the whole map
  kExcite,  // its input gates the channels of what the last kMean read
};

enum class Activation { kNone, kRelu, kHardSwish, kRelu6, kSilu, kSigmoid, kHardSigmoid };

// An activation, then a square sliding window.
struct Window {
  Kind kind;
  Activation activation;
  int kernel, stride, dilation, padding;

  int span() const { return (kernel - 1) * dilation + 1; }
  bool is_elementwise() const { return kind >= Kind::kActivation; }
  bool is_pointwise() const { return kind == Kind::kDense && kernel == 1 && stride == 1; }
  bool is_dense() const { return kind == Kind::kDense || kind == Kind::kFactorized; }
  bool has_depthwise() const { return kind == Kind::kDepthwise || kind == Kind::kSeparable; }
  bool has_matrix() const { return is_dense() || kind == Kind::kSeparable; }
  // Positions per input channel in the matrix.
  int taps() const {
    return kind == Kind::kDense ? kernel * kernel : kind == Kind::kFactorized ? 2 : 1;
  }
};

// A 1×1 convolution whose wide output is computed where it is read, and never stored.
struct Expansion {
  Term input;
  const float* matrix = nullptr;  // [wide channel][narrow channel]
};

struct WindowPass {
  Window window;
  Term input;
  Map output;
  const float* depthwise;    // [channel][ky][kx]
  const float* matrix;       // [output channel][tap][input channel]
  Expansion expansion = {};  // if it has a matrix, it gives the values of `input.map`
};

// One value per channel. The variance is the biased one.
struct Statistics {
  std::vector<double> mean, variance;
};

// The gradient at the window's output y is
// `sample_scale[n] * gain[c] * upstream + slope[c] * (y - mean[c]) + offset[c]`,
// which is batch norm's backward pass.
struct WindowGradients {
  Map upstream;
  const float *sample_scale, *gain, *slope, *mean, *offset;
  Map input;  // written unless its data is null
  Map base;   // added to `input` unless its data is null; it may be the same memory
  float *depthwise, *matrix;
  // If given, this starts at zero and gets what gradient_sums would give for `input`, which saves a
  // pass over memory.
  double* input_sums;
  const float* input_mean;
  // Behind an expansion, the wide gradient g is not stored either. `input` and `base` are then
  // narrow, and g reaches them through `back_matrix`. `products` gets the sum of g times the narrow
  // input added to it. Both matrices are laid out like the expansion's.
  const float* back_matrix = nullptr;
  double* products = nullptr;
};

// `activation(input) * gate`, or its mean over each image.
struct ElementPass {
  Term input;
  Activation activation;
  bool averages;
  Map gate;  // one pixel per image; absent if its data is null
};

// As in WindowGradients. `input` is always written, and may be the same memory as `upstream`.
struct ElementGradients {
  Map upstream, input, base;
  Map gate;  // written unless its data is null
  double* input_sums;
  const float* input_mean;
};

}  // namespace ogl::layers

namespace ogl::cpu {

OGL_DECLARE_PER_ISA(
    // `statistics`, if given, must have the output's channels, and gets those of the whole batch.
    void window_forward(const layers::WindowPass& pass, layers::Statistics* statistics,
                        int threads);
    void window_backward(const layers::WindowPass& pass, const layers::WindowGradients& gradients,
                         int threads);
    void element_forward(const layers::ElementPass& pass, const layers::Map& output, int threads);
    void element_backward(const layers::ElementPass& pass,
                          const layers::ElementGradients& gradients, int threads);
    // Adds each channel's sum to `sums`, and that of each pair's product to the square `products`.
    void second_moments(const layers::Term& term, double* sums, double* products, int threads);
    // `target += term × matrix + shift`, for a square matrix.
    void add_product(const layers::Term& term, const float* matrix, const float* shift,
                     const layers::Map& target, int threads);
    // No term may be `output` itself, except the first.
    void sum_terms(const layers::Term* terms, int count, const layers::Map& output, int threads);
    // `sums` is [image][2][padded channel]: of `gradient`, and of `gradient * (value - mean)`.
    // It must start at zero.
    void gradient_sums(const layers::Map& gradient, const layers::Map& value, const float* mean,
                       double* sums, int threads);)

}  // namespace ogl::cpu
