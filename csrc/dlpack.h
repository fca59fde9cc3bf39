// The part of DLPack's C exchange interface (ABI version 1) that describes a tensor without
// copying or owning it. It is the one stable way to do that in tens of nanoseconds.
#pragma once

#include <cstdint>

#include "tensor_view.h"

namespace ogl::dlpack {

constexpr uint32_t kMajorVersion = 1;
constexpr int32_t kCpuDevice = 1, kCudaDevice = 2;
constexpr uint8_t kFloatCode = 2;

struct Tensor {
  char* data;
  int32_t device_type, device_id;
  int32_t dims;
  uint8_t type_code, type_bits;
  uint16_t type_lanes;
  const int64_t* shape;
  const int64_t* strides;
  uint64_t byte_offset;

  // Whether it is float32, and has the device, shape and order in memory of `like`.
  bool resembles(const TensorView& like) const {
    const bool same_device = like.device == kCpu
                                 ? device_type == kCpuDevice
                                 : device_type == kCudaDevice && device_id == like.device;
    return same_device && type_code == kFloatCode && type_bits == 32 && type_lanes == 1 &&
           (dims == 0 || strides != nullptr) && like.has_layout(dims, shape, strides);
  }
};

struct Exchange {
  uint32_t major, minor;
  const void* older_versions;
  const void* owning_functions[3];
  int (*describe)(void* python_object, Tensor* out);  // returns 0, or sets a Python error
};

}  // namespace ogl::dlpack
