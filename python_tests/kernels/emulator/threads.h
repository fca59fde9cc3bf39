// A block as host threads. The only ordering between them is CUDA's own: barriers and shuffles.
#pragma once

#include <pthread.h>

#include <functional>
#include <thread>

#define __shared__ static

inline thread_local dim3 threadIdx;

namespace emulator {

// Its threads outlive the blocks, because starting one is slow under a sanitizer.
struct Pool {
  pthread_barrier_t gate, block, warps[kMaxThreads / kWarpSize];
  const std::function<void()>* body;

  explicit Pool(unsigned threads) {
    pthread_barrier_init(&gate, nullptr, threads + 1);
    pthread_barrier_init(&block, nullptr, threads);
    for (pthread_barrier_t& warp : warps) pthread_barrier_init(&warp, nullptr, kWarpSize);
    for (unsigned t = 0; t < threads; ++t) std::thread(&Pool::work, this, t).detach();
  }

  void work(unsigned index);
};

inline Pool* pools[kMaxThreads + 1];
inline thread_local Pool* own_pool;
inline thread_local unsigned shuffles;

inline void Pool::work(unsigned index) {
  threadIdx.x = index;
  own_pool = this;
  for (;;) {
    pthread_barrier_wait(&gate);
    shuffles = 0;
    (*body)();
    pthread_barrier_wait(&gate);
  }
}

inline void sync_warp() { pthread_barrier_wait(&own_pool->warps[threadIdx.x / kWarpSize]); }
inline unsigned next_shuffle() { return shuffles++; }

inline void run_block(unsigned threads, const std::function<void()>& body) {
  if (pools[threads] == nullptr) pools[threads] = new Pool(threads);
  Pool& pool = *pools[threads];
  pool.body = &body;
  pthread_barrier_wait(&pool.gate);
  pthread_barrier_wait(&pool.gate);
}

}  // namespace emulator

inline void __syncthreads() { pthread_barrier_wait(&emulator::own_pool->block); }
