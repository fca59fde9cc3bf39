#include "cpu/roofline.h"

#include "cpu/isa/simd.h"

namespace ogl::cpu::OGL_ISA {

float read_floats(const float* data, int64_t count, int threads) {
  constexpr int kStreams = 4;
  constexpr int64_t kPiece = 4096;
  float total = 0;
#pragma omp parallel for num_threads(threads) reduction(+ : total)
  for (int64_t piece = 0; piece < count / kPiece; ++piece) {
    const float* from = data + piece * kPiece;
    Floats sums[kStreams] = {};
    for (int64_t i = 0; i < kPiece; i += kStreams * kLanes) {
      for (int s = 0; s < kStreams; ++s) sums[s] += load(from + i + s * kLanes);
    }
    for (Floats sum : sums) total += sum_lanes(sum);
  }
  for (int64_t i = count - count % kPiece; i < count; ++i) total += data[i];
  return total;
}

int64_t multiply_add(int64_t rounds, int threads) {
  constexpr int kChains = 12;  // enough independent chains to hide the latency
  int64_t flops = 0;
#pragma omp parallel num_threads(threads) reduction(+ : flops)
  {
    volatile float opaque = 0.5f;
    const Floats factor = broadcast(opaque);
    Floats chains[kChains];
    for (Floats& chain : chains) chain = broadcast(opaque);
    for (int64_t round = 0; round < rounds; ++round) {
      for (Floats& chain : chains) chain = chain * factor + factor;
    }
    for (Floats chain : chains) opaque = opaque + sum_lanes(chain);
    flops += 2 * rounds * kChains * kLanes;
  }
  return flops;
}

}  // namespace ogl::cpu::OGL_ISA
