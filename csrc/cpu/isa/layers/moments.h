// Batch norm's statistics. Float32 sums cover only a few pixels, and are joined in float64, so
// their error grows neither with the map nor with its distance from zero.
#pragma once

#include "cpu/isa/layers/doubles.h"

namespace ogl::cpu::OGL_ISA {

// The sums of a few pixels' distances from a pivot, and of their squares.
struct PivotedSums {
  Floats pivot, sum = {}, squares = {};

  // Calls `visit(value)` for each of the `count` pixels.
  template <typename Visit>
  static PivotedSums about(Floats pivot, const float* from, int64_t step, int count, Visit visit) {
    PivotedSums even{pivot}, odd{pivot};  // two, so that an addition need not wait for the last
    const auto take = [&](PivotedSums& sums) {
      const Floats value = load(from), distance = value - pivot;
      visit(value);
      sums.sum += distance;
      sums.squares += distance * distance;
      from += step;
    };
    for (int pair = 0; pair < count / 2; ++pair) take(even), take(odd);
    if (count % 2) take(even);
    return {pivot, even.sum + odd.sum, even.squares + odd.squares};
  }

  // Whether a pivot lies over three deviations from the mean. Its distance then hides the variance.
  bool is_off_centre(int count) const { return any_lane(sum * sum > squares * (0.9f * count)); }
};

// Per channel, the mean of the pixels seen so far and the sum of their squared deviations.
// It is a view of memory that the caller holds.
class Moments {
 public:
  static int64_t floats(int channels) { return 2 * (2 * layers::padded(channels) + kCountRoom); }

  Moments(float* memory, int channels)
      : stride_(layers::padded(channels)),
        values_(reinterpret_cast<double*>(memory)),
        count_(values_[2 * stride_]) {}

  void clear() { std::fill(values_, &count_ + 1, 0.0); }

  // How `added` more pixels weigh against those seen so far.
  struct Weights {
    double per_pixel, of_mean, of_gap;
  };

  // Counts the pixels. Their sums must follow, for every channel.
  Weights admit(double added) {
    const double before = count_;
    count_ += added;
    return {1 / added, added / count_, before * (added / count_)};
  }

  void add(int channel, const PivotedSums& sums, const Weights& weights) {
    for_halves([&](int lane, auto widen) {
      const Doubles sum = widen(sums.sum), distance = sum * weights.per_pixel;
      join(channel + lane, widen(sums.pivot) + distance, widen(sums.squares) - sum * distance,
           weights);
    });
  }

  void add(const Moments& other) {
    const Weights weights = admit(other.count_);
    for (int channel = 0; channel < stride_; channel += kLanes / 2) {
      const double* theirs = &other.values_[channel];
      join(channel, load(theirs), load(theirs + stride_), weights);
    }
  }

  double mean(int channel) const { return values_[channel]; }
  double variance(int channel) const { return std::max(values_[stride_ + channel] / count_, 0.0); }

 private:
  // The pairwise update of Chan, Golub and LeVeque.
  void join(int channel, Doubles mean, Doubles deviations, const Weights& weights) {
    double* ours = &values_[channel];
    const Doubles gap = mean - load(ours);
    store(ours, load(ours) + gap * weights.of_mean);
    store(ours + stride_, load(ours + stride_) + deviations + gap * gap * weights.of_gap);
  }

  static constexpr int kCountRoom = 8;  // keeps what follows on a cache line's boundary

  const int stride_;
  double* const values_;
  double& count_;
};

}  // namespace ogl::cpu::OGL_ISA
