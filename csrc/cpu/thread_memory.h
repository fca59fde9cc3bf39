// Scratch memory for each thread of a kernel.
#pragma once

#include "layers/buffer.h"

namespace ogl::cpu {

// A processor prefetches far beyond the end of what a loop reads. If another thread writes there,
// the two take the same cache lines from each other, so a wide gap goes before each thread's part.
class ThreadMemory {
 public:
  ThreadMemory(int threads, int64_t floats)
      : step_(kGap + (floats + kLine - 1) / kLine * kLine), memory_(threads * step_) {}

  // Uninitialised floats, aligned to a cache line.
  float* of(int thread) const { return memory_.data() + kGap + thread * step_; }
  // The floats from one thread's part to the next.
  int64_t step() const { return step_; }

 private:
  static constexpr int64_t kLine = 16;
  static constexpr int64_t kGap = (128 << 10) / sizeof(float);  // 16 kB is too little on a Zen 5

  const int64_t step_;
  const layers::Buffer memory_;
};

}  // namespace ogl::cpu
