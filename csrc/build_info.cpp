#include "build_info.h"

namespace ogl {

const char* const kSourceHash = OGL_SOURCE_HASH;
const char* const kCudaAbsent = OGL_CUDA_ABSENT;

}  // namespace ogl
