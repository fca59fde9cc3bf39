// A float vector as wide as the instruction set being compiled: SSE2 or NEON, AVX2 or AVX-512.
#pragma once

#include <cstring>

#ifdef __AVX2__
#include <immintrin.h>
#endif

namespace ogl::cpu::OGL_ISA {

#if defined(__AVX512F__)
constexpr int kLanes = 16;
#elif defined(__AVX2__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif

// Supports + - * and comparisons, also with a scalar. `a * b + c` fuses where FMA exists.
using Floats = float __attribute__((vector_size(kLanes * sizeof(float))));

using Quad = float __attribute__((vector_size(4 * sizeof(float))));

inline Floats load(const float* from) {
  Floats value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

inline void store(float* to, Floats value) { std::memcpy(to, &value, sizeof value); }

inline Floats broadcast(float value) { return value - Floats{}; }

inline float sum_lanes(Floats value) {
#ifdef __AVX512F__
  return _mm512_reduce_add_ps(value);
#else
  float total = 0;
  for (int lane = 0; lane < kLanes / 2; ++lane) total += value[lane] + value[lane + kLanes / 2];
  return total;
#endif
}

}  // namespace ogl::cpu::OGL_ISA
