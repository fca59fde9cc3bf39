// Matrix products for convolutions. A table gives each pixel's place, so no patch is copied.
#pragma once

#include <vector>

#include "cpu/isa/layers/channels.h"
#include "cpu/isa/layers/lookahead.h"

namespace ogl::cpu::OGL_ISA {

// Pixel `p` starts at `data + offsets[tap * tap_stride + p]`.
struct Pixels {
  float* data;
  const int32_t* offsets;
  int64_t tap_stride = 0;
};

// AVX-512 has twice as many registers.
constexpr int kWidestPanel = kLanes == 16 ? 4 : 3, kTileRegisters = kLanes == 16 ? 24 : 12;

// The offsets of `count` pixels that follow each other.
inline std::vector<int32_t> evenly_spaced(int count, int step) {
  std::vector<int32_t> offsets(count);
  for (int i = 0; i < count; ++i) offsets[i] = i * step;
  return offsets;
}

// A packed matrix is a row of panels, each a few vectors wide and stored row by row.
// Calls `visit(first column, vectors)`.
template <typename Visit>
inline void for_panels(int columns, Visit visit) {
  for (int column = 0; column < columns;) {
    const int left = whole_vectors(columns - column) / kLanes;
    const int vectors = left == kWidestPanel + 1 ? left / 2 : std::min(left, kWidestPanel);
    if constexpr (kWidestPanel == 4) {
      if (vectors == 4) visit(column, Constant<4>{});
    }
    if (vectors == 3) visit(column, Constant<3>{});
    if (vectors == 2) visit(column, Constant<2>{});
    if (vectors == 1) visit(column, Constant<1>{});
    column += vectors * kLanes;
  }
}

// `to = from × matrix` over `count` pixels, or `+=` with `kAdd`. The matrix is packed, and has
// `taps * depth` rows.
template <bool kAdd>
void multiply(Pixels from, int count, int taps, int depth, const float* matrix, int columns,
              Pixels to, Lookahead& ahead);

// `matrix += fromᵀ × gradient`, where `gradient` holds `count` pixels of whole vectors.
void add_matrix_gradient(Pixels from, int count, int taps, int depth, const float* gradient,
                         int columns, float* matrix, Lookahead& ahead);

}  // namespace ogl::cpu::OGL_ISA
