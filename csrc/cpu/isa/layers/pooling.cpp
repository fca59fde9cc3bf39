// Max and average pooling over windows 2 or 3 wide.
#include "cpu/isa/layers/sweep.h"

namespace ogl::cpu::OGL_ISA {
namespace {

template <int kKernel>
class Pool {
 public:
  Pool(const Sweep& sweep, int row)
      : rows_(sweep.rows_under(row)),
        stride_(sweep.window.stride),
        padding_(sweep.window.padding),
        in_width_(sweep.in.width),
        block_stride_(sweep.block_stride) {
    for (int columns = 1; columns <= kKernel; ++columns) {
      shares_[columns] = 1.f / (columns * (rows_.end - rows_.first));
    }
  }

  // Calls `visit(offset in the ring)` for each tap, in torch's order.
  template <typename Visit>
  [[gnu::always_inline]] void for_taps(int channel, int x, Visit visit) const {
    const int64_t start = channel / kLanes * block_stride_ + x * stride_ * kLanes;
    OGL_UNROLL
    for (int ky = 0; ky < kKernel; ++ky) {
      if (ky < rows_.first || ky >= rows_.end) continue;
      OGL_UNROLL
      for (int kx = 0; kx < kKernel; ++kx) visit(rows_.offsets[ky] + start + kx * kLanes);
    }
  }

  // Each tap's weight in an average.
  float share(int x) const {
    const int left = x * stride_ - padding_;
    return shares_[std::min(left + kKernel, in_width_) - std::max(left, 0)];
  }

 private:
  const RowsUnder rows_;
  const int stride_, padding_, in_width_;
  const int64_t block_stride_;
  float shares_[kKernel + 1] = {};
};

// Calls `visit(pool, is max pooling, channel, lanes, x)` for each vector of the output row.
template <typename Visit>
void for_outputs(const Sweep& sweep, int row, Lookahead& ahead, Visit visit) {
  const auto cover = [&](const auto pool) {
    const int width = sweep.out.width;
    with_flag(sweep.window.kind == layers::Kind::kMaxPool, [&](auto maximum) {
      for_channels(sweep.out.channels, [&](int channel, auto lanes) {
        // Neighbours' windows overlap, so visiting them in turn would wait for each store.
        for (int phase = 0; phase < 3; ++phase) {
          ahead.tick();
          for (int x = phase; x < width; x += 3) visit(pool, maximum, channel, lanes, x);
        }
      });
    });
  };
  sweep.window.kernel == 2 ? cover(Pool<2>(sweep, row)) : cover(Pool<3>(sweep, row));
}

}  // namespace

[[gnu::flatten]] void pool_forward(const Sweep& sweep, int row, const float* ring, float* out,
                                   Lookahead& ahead) {
  const int64_t pitch = sweep.out_lanes;
  for_outputs(sweep, row, ahead, [=](const auto& pool, auto maximum, int channel, auto, int x) {
    Floats result = {};
    if constexpr (maximum) {
      result -= std::numeric_limits<float>::infinity();
      decltype(result != result) is_nan = {};
      pool.for_taps(channel, x, [&](int64_t tap) {
        const Floats value = load(ring + tap);
        result = value > result ? value : result;
        is_nan |= value != value;
      });
      result = is_nan ? broadcast(std::numeric_limits<float>::quiet_NaN()) : result;
    } else {
      pool.for_taps(channel, x, [&](int64_t tap) { result += load(ring + tap); });
      result *= pool.share(x);
    }
    store(out + x * pitch + channel, result);
  });
}

[[gnu::flatten]] void pool_backward(const Sweep& sweep, int64_t image, int row, const float* ring,
                                    const float* gradient, float* ring_gradient, Lookahead& ahead) {
  const int64_t pitch = sweep.out_lanes, out_pitch = sweep.out.pitch;
  const float* out = sweep.out.at(image, int64_t{row} * sweep.out.width);
  for_outputs(
      sweep, row, ahead, [=](const auto& pool, auto maximum, int channel, auto lanes, int x) {
        Floats left = load(gradient + x * pitch + channel);
        if constexpr (maximum) {
          // As in torch, the first tap that equals the maximum takes the whole gradient.
          const Floats largest = lanes.read(out + x * out_pitch + channel);
          pool.for_taps(channel, x, [&](int64_t tap) {
            const auto below = load(ring + tap) < largest;
            store(ring_gradient + tap, load(ring_gradient + tap) + (below ? Floats{} : left));
            left = below ? left : Floats{};
          });
        } else {
          left *= pool.share(x);
          pool.for_taps(channel, x, [&](int64_t tap) {
            store(ring_gradient + tap, load(ring_gradient + tap) + left);
          });
        }
      });
}

}  // namespace ogl::cpu::OGL_ISA
