// What the kernels know of a tensor. The memory it describes is checked to exist.
#pragma once

#include <array>
#include <cstdint>

namespace ogl {

enum class DType { kFloat32, kFloat64, kInt32, kInt64, kUInt8, kOther };

constexpr int kCpu = -1;  // any other device is a CUDA index
constexpr int kMaxDims = 8;

struct TensorView {
  void* data = nullptr;
  DType dtype = DType::kOther;
  int device = kCpu;
  int dims = 0;
  std::array<int64_t, kMaxDims> shape{};
  std::array<int64_t, kMaxDims> strides{};  // in elements

  template <typename T>
  T* as() const {
    return static_cast<T*>(data);
  }

  int64_t numel() const {
    int64_t count = 1;
    for (int d = 0; d < dims; ++d) count *= shape[d];
    return count;
  }

  // Elements from the first to the last one addressed.
  int64_t span() const {
    if (numel() == 0) return 0;
    int64_t last = 0;
    for (int d = 0; d < dims; ++d) last += (shape[d] - 1) * strides[d];
    return last + 1;
  }

  // The stride of a dimension of one element means nothing, so it may differ.
  bool has_layout(int other_dims, const int64_t* other_shape, const int64_t* other_strides) const {
    if (other_dims != dims) return false;
    for (int d = 0; d < dims; ++d) {
      if (other_shape[d] != shape[d]) return false;
      if (shape[d] > 1 && other_strides[d] != strides[d]) return false;
    }
    return true;
  }

  bool is_contiguous() const {
    int64_t expected = 1;
    for (int d = dims - 1; d >= 0; --d) {
      if (shape[d] != 1 && strides[d] != expected) return numel() == 0;
      expected *= shape[d];
    }
    return true;
  }

  bool is_channels_last() const {
    if (dims != 4) return false;
    int64_t expected = 1;
    for (int d : {1, 3, 2, 0}) {
      if (shape[d] != 1 && strides[d] != expected) return false;
      expected *= shape[d];
    }
    return true;
  }
};

}  // namespace ogl
