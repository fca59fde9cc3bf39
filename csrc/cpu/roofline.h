// The loops that benchmarks time to find this machine's floors.
#pragma once

#include <cstdint>

#include "cpu/dispatch.h"

namespace ogl::cpu {

OGL_DECLARE_PER_ISA(
    // Reads every value once, and returns their sum.
    float read_floats(const float* data, int64_t count, int threads);
    // Does arithmetic in registers at the peak rate, and returns the number of operations.
    int64_t multiply_add(int64_t rounds, int threads);)

}  // namespace ogl::cpu
