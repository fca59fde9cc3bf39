// Walks channels a vector at a time, and splits a batch between threads.
#pragma once

#include <algorithm>
#include <type_traits>

#include "cpu/isa/simd.h"
#include "layers/kernels.h"

#define OGL_UNROLL _Pragma("GCC unroll 32")

namespace ogl::cpu::OGL_ISA {

template <int kValue>
using Constant = std::integral_constant<int, kValue>;

constexpr int whole_vectors(int channels) { return (channels + kLanes - 1) / kLanes * kLanes; }

struct AllLanes {
  Floats read(const float* from) const { return load(from); }
  void write(float* to, Floats value) const { store(to, value); }
};

// The last few channels of a pixel. The other lanes read as zero.
struct FirstLanes {
  int count;

#ifdef __AVX512F__
  __mmask16 mask() const { return static_cast<__mmask16>((1 << count) - 1); }
  Floats read(const float* from) const { return _mm512_maskz_loadu_ps(mask(), from); }
  void write(float* to, Floats value) const { _mm512_mask_storeu_ps(to, mask(), value); }
#else
  Floats read(const float* from) const {
#ifdef __AVX2__
    const __m256i lanes = _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7);
    return _mm256_maskload_ps(from, _mm256_cmpgt_epi32(_mm256_set1_epi32(count), lanes));
#else
    return Floats{from[0], count > 1 ? from[1] : 0, count > 2 ? from[2] : 0, 0};
#endif
  }

  // AVX2's masked stores are slow on AMD processors.
  void write(float* to, Floats value) const {
#ifdef __AVX2__
    __m128 rest = _mm256_castps256_ps128(value);
    if (count & 4) {
      _mm_storeu_ps(to, rest);
      rest = _mm256_extractf128_ps(value, 1);
      to += 4;
    }
#else
    const Floats rest = value;
#endif
    if (count & 3) to[0] = rest[0];
    if (count & 2) to[1] = rest[1];
    if ((count & 3) == 3) to[2] = rest[2];
  }
#endif
};

// Whether a comparison of Floats holds in any lane.
template <typename Mask>
inline bool any_lane(Mask mask) {
#if defined(__AVX512F__)
  return _mm512_movepi32_mask(reinterpret_cast<__m512i>(mask)) != 0;
#elif defined(__AVX2__)
  return _mm256_movemask_ps(reinterpret_cast<__m256>(mask)) != 0;
#else
  return (mask[0] | mask[1] | mask[2] | mask[3]) != 0;
#endif
}

// A run of pixels.
struct Row {
  float* data;
  int64_t pitch;
};

inline Row row_of(const layers::Map& map, int64_t image, int row) {
  return {map.data ? map.at(image, int64_t{row} * map.width) : nullptr, map.pitch};
}

// Starts to load what lies `floats` further on, which need not exist.
inline void prefetch(const float* from, int64_t floats) {
  const auto address = reinterpret_cast<uintptr_t>(from) + floats * sizeof(float);
  __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 2);
}

// Calls `visit(first channel, lanes)` for each vector of channels.
template <typename Visit>
inline void for_channels(int channels, Visit visit) {
  int channel = 0;
  for (; channel + kLanes <= channels; channel += kLanes) visit(channel, AllLanes{});
  if (channel < channels) visit(channel, FirstLanes{channels - channel});
}

// Calls `visit(std::true_type or std::false_type)`, to keep a test out of an inner loop.
template <typename Visit>
inline void with_flag(bool flag, Visit visit) {
  flag ? visit(std::true_type{}) : visit(std::false_type{});
}

inline int count_parts(int64_t batch, int threads) {
  return static_cast<int>(std::clamp<int64_t>(batch, 1, std::max(threads, 1)));
}

// Calls `visit(part, first image, end image)`. The split is fixed, so sums repeat exactly.
template <typename Visit>
inline void for_parts(int64_t batch, int parts, Visit visit) {
#pragma omp parallel for num_threads(parts) schedule(static, 1) if (parts > 1)
  for (int part = 0; part < parts; ++part) {
    visit(part, batch * part / parts, batch * (part + 1) / parts);
  }
}

// Calls `visit(image, first pixel, pixels)` for pieces that fit the first-level cache.
template <typename Visit>
void for_pieces(const layers::Map& map, int threads, Visit visit) {
  const int64_t pixels = map.pixels(), piece = std::max(1024 / map.channels, 16);
  for_parts(map.batch, count_parts(map.batch, threads), [&](int, int64_t image, int64_t end) {
    for (; image < end; ++image) {
      for (int64_t first = 0; first < pixels; first += piece) {
        visit(image, first, std::min(piece, pixels - first));
      }
    }
  });
}

}  // namespace ogl::cpu::OGL_ISA
