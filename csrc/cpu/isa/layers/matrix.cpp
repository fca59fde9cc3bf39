#include "cpu/isa/layers/matrix.h"

namespace ogl::cpu::OGL_ISA {
namespace {

// Covers `count` rows with tiles of `kRows`, then smaller ones: `visit(first row, rows)`.
template <int kRows, typename Visit>
inline void for_tiles(int first, int count, Visit visit) {
  for (; first + kRows <= count; first += kRows) visit(first, Constant<kRows>{});
  if constexpr (kRows > 1) for_tiles<(kRows > 4 ? 4 : kRows / 2)>(first, count, visit);
}

// As many rows as leave registers for the operands.
constexpr int tile_rows(int vectors) { return std::min(8, kTileRegisters / vectors); }

// `sums[r][v] += scalar(r) * row[v]`
template <int kRows, int kVectors, typename Scalar>
[[gnu::always_inline]] inline void add_outer(Floats (&sums)[kRows][kVectors], const float* row,
                                             Scalar scalar) {
  Floats values[kVectors];
  OGL_UNROLL
  for (int v = 0; v < kVectors; ++v) values[v] = load(row + v * kLanes);
  OGL_UNROLL
  for (int r = 0; r < kRows; ++r) {
    const Floats factor = broadcast(scalar(r));
    OGL_UNROLL
    for (int v = 0; v < kVectors; ++v) sums[r][v] += factor * values[v];
  }
}

template <bool kAdd, int kRows, int kVectors, typename Place>
[[gnu::always_inline]] inline void write_tile(const Floats (&sums)[kRows][kVectors], Place place) {
  OGL_UNROLL
  for (int r = 0; r < kRows; ++r) {
    float* to = place(r);
    OGL_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      store(to + v * kLanes, kAdd ? load(to + v * kLanes) + sums[r][v] : sums[r][v]);
    }
  }
}

}  // namespace

template <bool kAdd>
void multiply(Pixels from, int count, int taps, int depth, const float* matrix, int columns,
              Pixels to, Lookahead& ahead) {
  for_panels(columns, [&](int column, auto vectors) {
    constexpr int kVectors = decltype(vectors)::value;
    for_tiles<tile_rows(kVectors)>(0, count, [&](int first, auto rows) {
      constexpr int kRows = decltype(rows)::value;
      Floats sums[kRows][kVectors] = {};
      const float* row = matrix + int64_t{column} * taps * depth;
      int tap = 0;
      do {
        ahead.tick();
        const float* pixels[kRows];
        OGL_UNROLL
        for (int r = 0; r < kRows; ++r) {
          pixels[r] = from.data + from.offsets[tap * from.tap_stride + first + r];
        }
        int64_t k = 0;
        do {
          add_outer(sums, row, [&](int r) { return pixels[r][k]; });
          row += kVectors * kLanes;
        } while (++k < depth);
      } while (++tap < taps);
      write_tile<kAdd>(sums, [&](int r) { return to.data + to.offsets[first + r] + column; });
    });
  });
}

template void multiply<false>(Pixels, int, int, int, const float*, int, Pixels, Lookahead&);
template void multiply<true>(Pixels, int, int, int, const float*, int, Pixels, Lookahead&);

void add_matrix_gradient(Pixels from, int count, int taps, int depth, const float* gradient,
                         int columns, float* matrix, Lookahead& ahead) {
  const int64_t pitch = whole_vectors(columns);
  for_panels(columns, [&](int column, auto vectors) {
    constexpr int kVectors = decltype(vectors)::value;
    constexpr int64_t kWidth = kVectors * kLanes;
    for (int tap = 0; tap < taps; ++tap) {
      const int32_t* offsets = from.offsets + tap * from.tap_stride;
      float* panel = matrix + (int64_t{column} * taps + tap * kWidth) * depth;
      for_tiles<tile_rows(kVectors)>(0, depth, [&](int first, auto rows) {
        ahead.tick();
        Floats sums[decltype(rows)::value][kVectors] = {};
        const float* row = gradient + column;
        int64_t p = 0;
        do {
          const float* pixel = from.data + first + offsets[p];
          add_outer(sums, row, [&](int r) { return pixel[r]; });
          row += pitch;
        } while (++p < count);
        write_tile<true>(sums, [&](int r) { return panel + (first + r) * kWidth; });
      });
    }
  });
}

}  // namespace ogl::cpu::OGL_ISA
