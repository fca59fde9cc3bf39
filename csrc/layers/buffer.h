// Memory for activations. Freed blocks are kept for the next step, because a block fresh from the
// system costs a page fault per page, which takes longer than most kernels take to fill it.
#pragma once

#include <cstdint>

namespace ogl::layers {

// Uninitialised floats, aligned to a cache line.
class Buffer {
 public:
  explicit Buffer(int64_t floats);
  ~Buffer();
  Buffer(const Buffer&) = delete;
  Buffer& operator=(const Buffer&) = delete;

  float* data() const { return data_; }

 private:
  int64_t bytes_;
  float* data_;
};

// Returns the kept blocks to the system, and gives their size in bytes.
int64_t release_cached_memory();

}  // namespace ogl::layers
