// Moves matrices into and out of the panels that matrix.h multiplies.
#pragma once

#include "cpu/isa/layers/matrix.h"

namespace ogl::cpu::OGL_ISA {

// `from[row * pitch + column]` is the matrix. Its last panel is padded with zeros.
void pack(const float* from, int64_t pitch, int64_t rows, int columns, float* packed, int threads);
// The same for `from[column * rows + row]`.
void pack_transposed(const float* from, int64_t rows, int columns, float* packed, int threads);
// Undoes that, for the sum of `count` packed matrices that lie `step` apart. The first is changed.
void unpack_sum(float* packed, int count, int64_t step, int64_t rows, int columns, float* to,
                int threads);

}  // namespace ogl::cpu::OGL_ISA
