// Facts fixed when the binary was built.
#pragma once

namespace ogl {

extern const char* const kSourceHash;
extern const char* const kCudaAbsent;  // why there are no CUDA kernels; empty when there are

}  // namespace ogl
