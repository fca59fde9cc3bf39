// Float64 vectors, for sums that run over a whole map.
#pragma once

#include "cpu/isa/layers/channels.h"

namespace ogl::cpu::OGL_ISA {

// As wide as Floats, so with half as many lanes.
using Doubles = double __attribute__((vector_size(sizeof(Floats))));

inline Doubles load(const double* from) {
  Doubles value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

inline void store(double* to, Doubles value) { std::memcpy(to, &value, sizeof value); }

// Calls `visit(first lane, widen)` for each half of a vector. `widen(floats)` gives that half.
template <typename Visit>
[[gnu::always_inline]] inline void for_halves(Visit visit) {
#if defined(__AVX512F__)
  visit(0, [](Floats x) -> Doubles { return _mm512_cvtps_pd(_mm512_castps512_ps256(x)); });
  visit(8, [](Floats x) -> Doubles { return _mm512_cvtps_pd(_mm512_extractf32x8_ps(x, 1)); });
#elif defined(__AVX2__)
  visit(0, [](Floats x) -> Doubles { return _mm256_cvtps_pd(_mm256_castps256_ps128(x)); });
  visit(4, [](Floats x) -> Doubles { return _mm256_cvtps_pd(_mm256_extractf128_ps(x, 1)); });
#else
  visit(0, [](Floats x) { return Doubles{x[0], x[1]}; });
  visit(2, [](Floats x) { return Doubles{x[2], x[3]}; });
#endif
}

[[gnu::always_inline]] inline void add_to(double* totals, Floats value) {
  for_halves(
      [&](int lane, auto widen) { store(totals + lane, load(totals + lane) + widen(value)); });
}

}  // namespace ogl::cpu::OGL_ISA
