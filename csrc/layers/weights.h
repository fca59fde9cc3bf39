// Moves weights and their gradients between torch's layouts and the kernels'.
#pragma once

#include <algorithm>

#include "layers/graph.h"

namespace ogl::layers {

// A unit's weights, or their gradients, in the order that WindowPass takes.
class UnitWeights {
 public:
  // Whether that is also the order of a contiguous tensor.
  static bool keeps_order(const Unit& unit) {
    return unit.weights.size() == 1 && (unit.window.has_depthwise() || unit.window.kernel == 1);
  }

  // The values of the weights. They are copied only if their order differs.
  UnitWeights(const Unit& unit, const Tensors& tensors, const Map& input, const Map& output)
      : UnitWeights(unit, tensors, input, output,
                    keeps_order(unit) && tensors[unit.weights[0]].is_contiguous()
                        ? tensors[unit.weights[0]].as<float>()
                        : nullptr) {
    if (data_ != memory_.data()) return;
    if (unit.window.kind == Kind::kFactorized) std::fill_n(data_, size_, 0.f);
    for_weights([&](int index, int64_t strided, int64_t, float& ours) {
      ours = tensors_[index].as<float>()[strided];
    });
  }

  // Room for the gradients: at `place`, or else in new memory.
  UnitWeights(const Unit& unit, const Tensors& tensors, const Map& input, const Map& output,
              float* place)
      : unit_(unit),
        tensors_(tensors),
        depthwise_size_(unit.window.has_depthwise() ? tensors[unit.weights[0]].numel() : 0),
        filter_size_(unit.window.has_matrix() ? int64_t{unit.window.taps()} * input.channels : 0),
        size_(depthwise_size_ + filter_size_ * output.channels),
        memory_(place ? 0 : size_),
        data_(place ? place : memory_.data()) {}

  float* depthwise() const { return data_; }
  float* matrix() const { return data_ + depthwise_size_; }

  // Adds the values to the contiguous arrays `gradients[tensor index]` that are not null.
  void add_to(const std::vector<float*>& gradients) const {
    for_weights([&](int index, int64_t, int64_t contiguous, float& ours) {
      if (gradients[index]) gradients[index][contiguous] += ours;
    });
  }

 private:
  template <typename Visit>
  void for_weights(Visit visit) const {
    float* start = data_;
    for (int index : unit_.weights) {
      const auto shape = tensors_[index].shape, strides = tensors_[index].strides;
      const int64_t area = shape[2] * shape[3];
      const bool is_depthwise = start < matrix();
      const int64_t filter_size = is_depthwise ? area : filter_size_;
      for (int64_t filter = 0; filter < shape[0]; ++filter) {
        for (int64_t tap = 0; tap < area; ++tap) {
          const int64_t strided =
              filter * strides[0] + tap / shape[3] * strides[2] + tap % shape[3] * strides[3];
          float* ours = start + filter * filter_size + tap * shape[1];
          for (int64_t c = 0; c < shape[1]; ++c) {
            visit(index, strided + c * strides[1], (filter * shape[1] + c) * area + tap, ours[c]);
          }
        }
      }
      // The second weight of a factorized window has the later filters and the second tap.
      start += shape[0] * filter_size + (is_depthwise ? 0 : shape[1]);
    }
  }

  const Unit& unit_;
  const Tensors& tensors_;
  const int64_t depthwise_size_, filter_size_, size_;
  const Buffer memory_;
  float* const data_;
};

// A branch's scale for each image; empty for a branch without one.
inline std::vector<float> sample_scales(const Tensors& tensors, int scale, int64_t batch) {
  if (scale == kNone) return {};
  const TensorView& tensor = tensors[scale];
  const int64_t stride = tensor.numel() == 1 ? 0 : tensor.strides[0];
  std::vector<float> scales(batch);
  for (int64_t image = 0; image < batch; ++image) {
    scales[image] = tensor.as<float>()[image * stride];
  }
  return scales;
}

template <typename Vector>
auto data_or_null(Vector& values) {
  return values.empty() ? nullptr : values.data();
}

}  // namespace ogl::layers
