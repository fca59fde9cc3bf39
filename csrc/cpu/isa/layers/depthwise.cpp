// Depthwise convolution. A run of output pixels stays in registers while each input is loaded once.
#include "cpu/isa/layers/sweep.h"

namespace ogl::cpu::OGL_ISA {
namespace {

template <int kKernel, int kStride, int kDilation>
struct Depthwise {
  static constexpr int kArea = kKernel * kKernel;

  template <int kRun>
  static constexpr int kColumns = (kRun - 1) * kStride + (kKernel - 1) * kDilation + 1;

  // Calls `visit(output pixel, kx)` for each use of an input column. It all unrolls.
  template <int kRun, typename Visit>
  [[gnu::always_inline]] static void for_uses(int column, Visit visit) {
    OGL_UNROLL
    for (int kx = 0; kx < kKernel; ++kx) {
      const int start = column - kx * kDilation;
      if (start >= 0 && start % kStride == 0 && start / kStride < kRun) visit(start / kStride, kx);
    }
  }

  // Calls `visit(channel, first output pixel, run, offset in a ring row)` to cover a row.
  template <typename Visit>
  [[gnu::always_inline]] static void for_runs(const Sweep& sweep, Lookahead& ahead, Visit visit) {
    const int width = sweep.out.width;
    for (int channel = 0; channel < sweep.in_lanes; channel += kLanes) {
      const int64_t start = channel / kLanes * sweep.block_stride;
      int x = 0;
      const auto cover = [&](auto run, int end) {
        for (; x + run <= end; x += run) {
          ahead.tick();
          visit(channel, x, run, start + x * kStride * kLanes);
        }
      };
      // Widths of 7, 14 and 28 are as common as powers of two.
      cover(Constant<8>{}, width % 7 == 0 ? 0 : width);
      cover(Constant<7>{}, width);
      cover(Constant<4>{}, width);
      cover(Constant<1>{}, width);
    }
  }

  static void forward(const Sweep& sweep, int row, const float* ring, float* out,
                      Lookahead& ahead) {
    const RowsUnder rows = sweep.rows_under(row);
    const int64_t pitch = sweep.in_lanes;
    const float* all_weights = sweep.depthwise.data();
    for_runs(sweep, ahead, [&](int channel, int x, auto run, int64_t offset) {
      constexpr int kRun = decltype(run)::value;
      Floats sums[kRun] = {};
      _Pragma("GCC unroll 1") for (int ky = rows.first; ky < rows.end; ++ky) {
        const float* in = ring + rows.offsets[ky] + offset;
        const float* row_weights = all_weights + channel * kArea + ky * kKernel * kLanes;
        Floats weights[kKernel];
        OGL_UNROLL
        for (int kx = 0; kx < kKernel; ++kx) weights[kx] = load(row_weights + kx * kLanes);
        OGL_UNROLL
        for (int column = 0; column < kColumns<kRun>; ++column) {
          const Floats value = load(in + column * kLanes);
          for_uses<kRun>(column, [&](int p, int kx) { sums[p] += value * weights[kx]; });
        }
      }
      OGL_UNROLL
      for (int p = 0; p < kRun; ++p) store(out + (x + p) * pitch + channel, sums[p]);
    });
  }

  static void backward(const Sweep& sweep, int row, const float* ring, const float* gradient,
                       float* ring_gradient, float* weight_gradient, Lookahead& ahead) {
    const RowsUnder rows = sweep.rows_under(row);
    const int64_t pitch = sweep.in_lanes;
    const float* all_weights = sweep.depthwise.data();
    for_runs(sweep, ahead, [&](int channel, int x, auto run, int64_t offset) {
      constexpr int kRun = decltype(run)::value;
      Floats upstream[kRun];
      OGL_UNROLL
      for (int p = 0; p < kRun; ++p) upstream[p] = load(gradient + (x + p) * pitch + channel);
      _Pragma("GCC unroll 1") for (int ky = rows.first; ky < rows.end; ++ky) {
        const int64_t first_tap = channel * kArea + ky * kKernel * kLanes;
        const float* in = ring + rows.offsets[ky] + offset;
        Floats taps[kKernel];
        OGL_UNROLL
        for (int kx = 0; kx < kKernel; ++kx) {
          taps[kx] = load(weight_gradient + first_tap + kx * kLanes);
        }
        OGL_UNROLL
        for (int column = 0; column < kColumns<kRun>; ++column) {
          const Floats value = load(in + column * kLanes);
          for_uses<kRun>(column, [&](int p, int kx) { taps[kx] += value * upstream[p]; });
        }
        OGL_UNROLL
        for (int kx = 0; kx < kKernel; ++kx) {
          store(weight_gradient + first_tap + kx * kLanes, taps[kx]);
          taps[kx] = load(all_weights + first_tap + kx * kLanes);
        }
        float* to = ring_gradient + rows.offsets[ky] + offset;
        OGL_UNROLL
        for (int column = 0; column < kColumns<kRun>; ++column) {
          Floats sum = load(to + column * kLanes);
          bool used = false;
          for_uses<kRun>(column, [&](int p, int kx) {
            sum += taps[kx] * upstream[p];
            used = true;
          });
          if (used) store(to + column * kLanes, sum);
        }
      }
    });
  }
};

template <int kKernel, typename Visit>
void with_spacing(const layers::Window& window, Visit visit) {
  if (window.dilation == 1) {
    window.stride == 1 ? visit(Depthwise<kKernel, 1, 1>{}) : visit(Depthwise<kKernel, 2, 1>{});
  } else {
    window.stride == 1 ? visit(Depthwise<kKernel, 1, 2>{}) : visit(Depthwise<kKernel, 2, 2>{});
  }
}

template <typename Visit>
void with_shape(const layers::Window& window, Visit visit) {
  if (window.kernel == 3) with_spacing<3>(window, visit);
  if (window.kernel == 5) with_spacing<5>(window, visit);
  if (window.kernel == 7) with_spacing<7>(window, visit);
}

}  // namespace

void depthwise_forward(const Sweep& sweep, int row, const float* ring, float* out,
                       Lookahead& ahead) {
  with_shape(sweep.window, [&](auto shape) { shape.forward(sweep, row, ring, out, ahead); });
}

void depthwise_backward(const Sweep& sweep, int row, const float* ring, const float* gradient,
                        float* ring_gradient, float* weight_gradient, Lookahead& ahead) {
  with_shape(sweep.window, [&](auto shape) {
    shape.backward(sweep, row, ring, gradient, ring_gradient, weight_gradient, ahead);
  });
}

}  // namespace ogl::cpu::OGL_ISA
