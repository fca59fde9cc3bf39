// The plain data that describes a step to the CPU and the CUDA kernels. See docs/kernels.md.
#pragma once

#include <cmath>
#include <cstdint>

#ifdef __CUDACC__
#define OGL_SHARED __device__ __forceinline__
#define OGL_HOST_TOO __host__ __device__
#define OGL_UNROLL _Pragma("unroll 4")  // keeps several loads in flight
#else
#define OGL_SHARED __attribute__((always_inline)) inline
#define OGL_HOST_TOO
#define OGL_UNROLL
#endif

#if defined(_OPENMP) && !defined(__CUDACC__)
#define OGL_PRAGMA(...) _Pragma(#__VA_ARGS__)
#define OGL_SIMD(...) OGL_PRAGMA(omp simd __VA_ARGS__)
#else
#define OGL_SIMD(...)
#endif

namespace ogl {

// These three are also in ogl_ext/kernels/bases.py.
constexpr int kMaxRank = 256;
constexpr int kPanel = 32;  // a basis is stored as [panel][row][kPanel columns]
constexpr double kRankTolerance = 2e-6;

enum class Mode : int32_t { kStep, kLearn, kProject };

// How a step turns gradients into an update. See rules.h.
enum class Rule : int32_t { kSgd, kAdamW };

// One tensor of a slot. Columns follow its logical order, whatever its order in memory.
struct Segment {
  float* weight;
  float* momentum;  // or AdamW's first moment
  int64_t start;    // its first column
  int64_t size;
  int64_t channels;  // with `pixels`, the two extents that channels-last swaps
  int64_t pixels;    // 1 when memory is in logical order
  int32_t group;
  float* second_moment = nullptr;  // this and the count of steps so far are AdamW's
  float* steps = nullptr;
};

// The state of one ogl-filter layer: per group, two matrices of fan_in × fan_in.
struct Filter {
  float* covariance;
  const float* matrix;
  int32_t groups;  // 0 means no filter
  int32_t fan_in;
};

struct Slot {
  int64_t size;
  int64_t rows_at;      // into State::rows
  int64_t spectrum_at;  // into State::spectra
  int32_t limit;        // directions projected out, at most
  int32_t capacity;     // rows tracked, at most; 0 means one segment, without a basis
  int32_t first_segment;
  int32_t segments;
  Filter filter;  // only with a capacity of 0
};

struct Counts {
  int32_t tracked;
  int32_t in_effect;
  int32_t cycle;  // the position in the repair cycle
};

struct State {
  float* rows;
  double* spectra;  // per slot: `capacity` energies, then the square rotation
  Counts* counts;
};

// One of AdamW's moving averages. Each value is rounded from a double, since float32 would lose
// most digits of the other two if it derived them from a beta near 1.
struct Average {
  float beta, complement, log_beta;

  static Average of(double beta) {
    return {static_cast<float>(beta), static_cast<float>(1 - beta),
            static_cast<float>(std::log(beta))};
  }
};

struct Settings {
  const float* lr_on_device;  // replaces `lr` unless null
  float lr;
  float momentum;
  float weight_decay;
  int32_t nesterov;
  Average first{}, second{};  // with `eps`, what AdamW has for `momentum` and `nesterov`
  float eps = 0;
};

// What every kernel of one call needs. The pointers are device pointers.
struct Context {
  Mode mode;
  State effective;  // projected out
  State learning;   // updated; the same memory unless commits are manual
  const float* grad_scale;
  const float* found_inf;
  float covariance_decay;  // this and `keeps_norm` are for filters
  bool keeps_norm;
  Rule rule = Rule::kSgd;
};

template <typename T>
OGL_SHARED T smaller(T a, T b) {
  return a < b ? a : b;
}

template <typename T>
OGL_SHARED T larger(T a, T b) {
  return a > b ? a : b;
}

// Each pass recomputes its vectors instead of storing them, and needs the very same bits. So
// the rounding is spelled out, leaving the compiler no choice of what to fuse.
OGL_SHARED float fused(float a, float b, float c) {
#if defined(__CUDACC__) || defined(__FMA__) || defined(__ARM_FEATURE_FMA)
  return fmaf(a, b, c);
#else
  return a * b + c;
#endif
}

OGL_SHARED bool is_skipped(const Context& context) {
  return context.found_inf != nullptr && *context.found_inf != 0;
}

OGL_SHARED float gradient_factor(const Context& context) {
  return context.grad_scale == nullptr ? 1.0f : 1.0f / *context.grad_scale;
}

// Where the element with this logical index is in the segment's memory.
OGL_SHARED int64_t memory_offset(const Segment& segment, int64_t index) {
  if (segment.pixels == 1) return index;
  const int64_t within = index % (segment.channels * segment.pixels);
  return index - within + within % segment.pixels * segment.channels + within / segment.pixels;
}

// The index of the segment that holds `column`, among a slot's segments.
OGL_SHARED int segment_of(const Segment* segments, int count, int64_t column) {
  int low = 0;
  while (count > 1) {
    const int half = count / 2;
    if (segments[low + half].start <= column) low += half;
    count -= half;
  }
  return low;
}

// Where row 0 of the slot's basis has `column`. Each further row is kPanel floats on.
OGL_SHARED int64_t basis_offset(const Slot& slot, int64_t column) {
  return slot.rows_at + column / kPanel * kPanel * slot.capacity + column % kPanel;
}

}  // namespace ogl
