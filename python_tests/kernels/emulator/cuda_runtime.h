// Stands in for CUDA's header, so that an ordinary compiler runs csrc/cuda on the CPU.
//
// Blocks run one after another. A block's threads are fibers, which are fast, or with
// EMULATE_WITH_THREADS host threads, which the sanitizers understand.
#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>

#define __global__
#define OGL_GRID_CONSTANT(Type) const Type&  // all threads share one copy, as on the device
#define __launch_bounds__(...)

struct dim3 {
  unsigned x;
  dim3(unsigned value = 0) : x(value) {}
};

struct alignas(16) float4 {
  float x, y, z, w;
};

inline float4 make_float4(float x, float y, float z, float w) { return {x, y, z, w}; }

inline dim3 blockIdx;

namespace emulator {

constexpr unsigned kWarpSize = 32, kMaxThreads = 1024;

inline int launches = 0;
inline bool backwards = false;  // the order of blocks and fibers, on which nothing may depend

}  // namespace emulator

#ifdef EMULATE_WITH_THREADS
#include "threads.h"
#else
#include "fibers.h"
#endif

// Two alternating mailboxes let one barrier per shuffle suffice.
template <typename T>
T __shfl_down_sync(unsigned, T value, unsigned distance) {
  static T mailboxes[2][emulator::kMaxThreads];
  const unsigned self = threadIdx.x;
  T* mailbox = mailboxes[emulator::next_shuffle() % 2];
  mailbox[self] = value;
  emulator::sync_warp();
  return self % emulator::kWarpSize + distance < emulator::kWarpSize ? mailbox[self + distance]
                                                                     : value;
}

// Blocks run in turn, and the kernels call these from one thread of a block.
inline void __threadfence() {}

inline unsigned atomicInc(unsigned* counter, unsigned last) {
  const unsigned before = *counter;
  *counter = before >= last ? 0 : before + 1;
  return before;
}

enum cudaError_t { cudaSuccess, cudaErrorInvalidConfiguration };
enum cudaMemcpyKind { cudaMemcpyHostToDevice };
using cudaStream_t = struct Stream*;

inline const char* cudaGetErrorString(cudaError_t) { return "invalid configuration"; }
inline cudaError_t cudaGetLastError() { return cudaSuccess; }
inline cudaError_t cudaGetDevice(int*) { return cudaSuccess; }
inline cudaError_t cudaSetDevice(int) { return cudaSuccess; }
inline cudaError_t cudaStreamSynchronize(cudaStream_t) { return cudaSuccess; }

inline cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind,
                                   cudaStream_t) {
  std::memcpy(to, from, bytes);
  return cudaSuccess;
}

template <typename Argument>
cudaError_t cudaLaunchKernel(void (*kernel)(Argument), dim3 grid, dim3 block, void** arguments,
                             size_t, cudaStream_t) {
  using namespace emulator;
  if (grid.x == 0 || block.x == 0 || block.x > kMaxThreads || block.x % kWarpSize != 0) {
    return cudaErrorInvalidConfiguration;
  }
  ++launches;
  Argument argument = *static_cast<std::remove_reference_t<Argument>*>(arguments[0]);
  for (unsigned i = 0; i < grid.x; ++i) {
    blockIdx.x = backwards ? grid.x - 1 - i : i;
    run_block(block.x, [&] { kernel(argument); });
  }
  return cudaSuccess;
}
