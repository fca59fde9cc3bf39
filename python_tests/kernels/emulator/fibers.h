// A block as fibers on one host thread. Each runs until a barrier stops it.
#pragma once

#include <setjmp.h>
#include <ucontext.h>

#include <functional>
#include <memory>
#include <stdexcept>
#include <vector>

// Gathered in one section, which is filled with NaNs before each block.
#define __shared__ static __attribute__((section("emulated_shared")))
extern char __start_emulated_shared[], __stop_emulated_shared[];

inline dim3 threadIdx;

namespace emulator {

struct Barrier {
  unsigned arrived = 0, rounds = 0;
};

struct Fiber {
  static constexpr size_t kStackBytes = 32 * 1024;

  std::unique_ptr<char[]> stack;
  jmp_buf place;
  const Barrier* barrier;
  unsigned round, shuffles;
  bool finished;

  bool can_run() const { return !finished && (barrier == nullptr || barrier->rounds != round); }
};

inline std::vector<Fiber> fibers(kMaxThreads);
inline Barrier block_barrier, warp_barriers[kMaxThreads / kWarpSize];
inline unsigned block_size;
inline const std::function<void()>* block_body;
inline jmp_buf scheduler;

__attribute__((noinline)) inline void suspend() {
  if (_setjmp(fibers[threadIdx.x].place) == 0) _longjmp(scheduler, 1);
}

inline void fiber_main() {
  for (;;) {
    (*block_body)();
    fibers[threadIdx.x].finished = true;
    suspend();
  }
}

// Only a fiber's first start uses ucontext, whose switches cost a system call.
__attribute__((noinline)) inline void resume(unsigned index) {
  threadIdx.x = index;
  if (_setjmp(scheduler) != 0) return;
  Fiber& fiber = fibers[threadIdx.x];
  if (fiber.stack) _longjmp(fiber.place, 1);
  // Stacks of one size would all compete for the same few cache sets.
  const size_t bytes = Fiber::kStackBytes + threadIdx.x % 64 * 64;
  fiber.stack.reset(new char[bytes]);
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {};
  context.uc_stack.ss_sp = fiber.stack.get();
  context.uc_stack.ss_size = bytes;
  makecontext(&context, fiber_main, 0);
  setcontext(&context);
}

inline void wait(Barrier& barrier, unsigned members) {
  Fiber& fiber = fibers[threadIdx.x];
  fiber.barrier = &barrier;
  fiber.round = barrier.rounds;
  if (++barrier.arrived == members) barrier = {0, barrier.rounds + 1};
  suspend();
}

inline void sync_warp() { wait(warp_barriers[threadIdx.x / kWarpSize], kWarpSize); }
inline unsigned next_shuffle() { return fibers[threadIdx.x].shuffles++; }

inline void run_block(unsigned threads, const std::function<void()>& body) {
  std::memset(__start_emulated_shared, 0xff, __stop_emulated_shared - __start_emulated_shared);
  block_size = threads;
  block_body = &body;
  for (unsigned t = 0; t < threads; ++t) {
    fibers[t].barrier = nullptr;
    fibers[t].shuffles = 0;
    fibers[t].finished = false;
  }
  for (bool moved = true; moved;) {
    moved = false;
    for (unsigned i = 0; i < threads; ++i) {
      const unsigned t = backwards ? threads - 1 - i : i;
      if (!fibers[t].can_run()) continue;
      resume(t);
      moved = true;
    }
  }
  for (unsigned t = 0; t < threads; ++t) {
    if (!fibers[t].finished) throw std::logic_error("not every thread reaches a barrier");
  }
}

}  // namespace emulator

inline void __syncthreads() { emulator::wait(emulator::block_barrier, emulator::block_size); }
