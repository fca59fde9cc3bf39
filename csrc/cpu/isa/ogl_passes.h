// The two passes over a range of a slot's columns, one panel at a time.
#pragma once

#include "cpu/isa/ogl_tiles.h"
#include "cpu/isa/simd.h"
#include "ogl/columns.h"

namespace ogl::cpu::OGL_ISA {

// One row of a panel, in registers.
struct Pack {
  static constexpr int kVectors = kPanel / kLanes;
  Floats parts[kVectors];

  static OGL_SHARED Pack load(const float* from) {
    Pack pack;
    for (int v = 0; v < kVectors; ++v) pack.parts[v] = OGL_ISA::load(from + v * kLanes);
    return pack;
  }

  OGL_SHARED void store(float* to) const {
    for (int v = 0; v < kVectors; ++v) OGL_ISA::store(to + v * kLanes, parts[v]);
  }

  OGL_SHARED void scale(float factor) {
    for (Floats& part : parts) part *= factor;
  }

  OGL_SHARED void subtract(float factor, const Pack& other) {
    for (int v = 0; v < kVectors; ++v) {
#if defined(__AVX512F__)  // spelled out for the same reason as `fused`
      parts[v] = _mm512_fnmadd_ps(broadcast(factor), other.parts[v], parts[v]);
#elif defined(__AVX2__)
      parts[v] = _mm256_fnmadd_ps(broadcast(factor), other.parts[v], parts[v]);
#else
      parts[v] -= factor * other.parts[v];
#endif
    }
  }

  OGL_SHARED void add_products(const Pack& other, Floats& sum) const {
    Floats total = sum;
    for (int v = 0; v < kVectors; ++v) total += parts[v] * other.parts[v];
    sum = total;
  }
};

// In double, because the squares of float32 values leave its range at both ends.
inline double exact_square(const float* values, int64_t count) {
  double sum = 0;
  OGL_SIMD(reduction(+ : sum))
  for (int64_t k = 0; k < count; ++k) sum += static_cast<double>(values[k]) * values[k];
  return sum;
}

OGL_SHARED void add_dots(const float* basis, int rows, const Pack& pack, Floats* dots) {
  for (int r = 0; r < rows; ++r) {
    Pack::load(basis + r * kPanel).add_products(pack, dots[r]);
  }
}

// Overwrites `sums` with the measurement of columns [begin, end).
inline void measure(const Job& job, const Recipe& recipe, int64_t begin, int64_t end,
                    const Sums& sums) {
  const Context context = job.context;
  const int rows[3] = {recipe.rows[kUpdate], recipe.rows[kGradient],
                       recipe.repaired_row < 0 ? 0 : recipe.rows[kGradient]};
  const bool together =
      context.effective.rows == context.learning.rows && rows[kUpdate] == rows[kGradient];
  std::fill_n(sums.values, Sums::count(sums.capacity), 0.0);
  Tile tile;
  Floats dots[3][kMaxRank];
  alignas(64) float lanes[2][kTileColumns];
  for (int64_t first = begin; first < end; first += kTileColumns) {
    const int64_t last = std::min(end, first + kTileColumns);
    tile.read<false>(job, first, last);
    for (int lane = 0; lane < 3; ++lane) std::fill_n(dots[lane], rows[lane], Floats{});
    Floats squares[2] = {};
    int64_t at = basis_offset(job.slot, first);
    for (int64_t k = 0; k < last - first; k += kPanel, at += job.slot.capacity * kPanel) {
      Pack update = Pack::load(tile.update + k), gradient = Pack::load(tile.gradient + k);
      refine_columns(context, recipe, at, update, gradient);
      update.add_products(update, squares[kUpdate]);
      gradient.add_products(gradient, squares[kGradient]);
      update.store(lanes[kUpdate] + k);
      gradient.store(lanes[kGradient] + k);
      const float* learning = context.learning.rows + at;
      if (together) {
        for (int r = 0; r < rows[kUpdate]; ++r) {
          const Pack row = Pack::load(learning + r * kPanel);
          row.add_products(update, dots[kUpdate][r]);
          row.add_products(gradient, dots[kGradient][r]);
        }
      } else {
        add_dots(context.effective.rows + at, rows[kUpdate], update, dots[kUpdate]);
        add_dots(learning, rows[kGradient], gradient, dots[kGradient]);
      }
      if (rows[kRepair] > 0) {
        const Pack repaired = Pack::load(learning + recipe.repaired_row * kPanel);
        add_dots(learning, rows[kRepair], repaired, dots[kRepair]);
      }
    }
    for (int lane = 0; lane < 3; ++lane) {
      for (int r = 0; r < rows[lane]; ++r) sums.dots(lane)[r] += sum_lanes(dots[lane][r]);
    }
    for (int lane : {kUpdate, kGradient}) {
      const float square = sum_lanes(squares[lane]);
      const bool in_range = 1e-25f < square && square < 1e37f;
      sums.square(lane) += in_range ? square : exact_square(lanes[lane], last - first);
    }
  }
}

// Walks the tiles backwards, so that it starts with what `measure` left in the cache.
inline void finish(const Job& job, const Recipe& recipe, int64_t begin, int64_t end) {
  const Context context = job.context;
  Tile tile;
  for (int64_t t = (end - begin - 1) / kTileColumns; t >= 0; --t) {
    const int64_t first = begin + t * kTileColumns, last = std::min(end, first + kTileColumns);
    tile.read<true>(job, first, last);
    int64_t at = basis_offset(job.slot, first);
    for (int64_t k = 0; k < last - first; k += kPanel, at += job.slot.capacity * kPanel) {
      Pack update = Pack::load(tile.update + k);
      finish_columns(context, recipe, at, update, Pack::load(tile.gradient + k));
      if (recipe.rows[kUpdate] > 0) update.store(tile.update + k);
    }
    tile.write(job, first, last);
  }
}

}  // namespace ogl::cpu::OGL_ISA
