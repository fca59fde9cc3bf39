// A float vector as wide as the instruction set being compiled: SSE2 or NEON, or AVX2.
#pragma once

#include <cstring>

namespace ogl::cpu::OGL_ISA {

#ifdef __AVX2__
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif

// Supports + - * and comparisons, also with a scalar. `a * b + c` fuses where FMA exists.
using Floats = float __attribute__((vector_size(kLanes * sizeof(float))));

inline Floats load(const float* from) {
  Floats value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

inline void store(float* to, Floats value) { std::memcpy(to, &value, sizeof value); }

inline Floats broadcast(float value) { return value - Floats{}; }

inline float sum_lanes(Floats value) {
  float total = 0;
  for (int lane = 0; lane < kLanes / 2; ++lane) total += value[lane] + value[lane + kLanes / 2];
  return total;
}

}  // namespace ogl::cpu::OGL_ISA
