#include "layers/expansion.h"

#include <algorithm>
#include <cmath>

namespace ogl::layers {
namespace {

constexpr int64_t kSampledPixels = 61;
// How much smaller than the sum of its terms a variance may be. Each term is good to about 1e-7.
constexpr double kMostCancellation = 300;

// The shift that about centres each channel, judged by a few pixels from all over the batch.
std::vector<float> centring_shift(const Value& value) {
  const Map& map = value.map;
  const int64_t pixels = map.batch * map.pixels();
  std::vector<float> shift(value.shift.size());
  for (int64_t sample = 0; sample < kSampledPixels; ++sample) {
    const float* pixel = map.at(0, sample * pixels / kSampledPixels);
    for (int c = 0; c < map.channels; ++c) shift[c] -= value.scale[c] * pixel[c] / kSampledPixels;
  }
  return shift;
}

}  // namespace

// Each wide value costs one more multiply-add per narrow channel, and saves five trips to memory.
// The statistics cost the square of the narrow channels. These bounds are where it broke even.
bool is_worth_recomputing(const Map& narrow, const Map& wide) {
  const int ratio = narrow.channels <= 16 ? 2 : 3;
  return narrow.channels <= 24 && wide.channels >= ratio * narrow.channels && narrow.width >= 14;
}

std::optional<Unstored> measure_expansion(const Value& narrow, const float* matrix,
                                          Statistics& statistics, std::vector<double>& offset,
                                          int threads) {
  const size_t inputs = narrow.map.channels, outputs = offset.size();
  const double count = narrow.map.batch * narrow.map.pixels();
  Unstored result{centring_shift(narrow), std::vector<double>(inputs),
                  std::vector<double>(outputs * inputs)};
  std::vector<double>& centre = result.centre;
  std::vector<double> covariance(inputs * inputs), squares(inputs), taken(outputs);
  OGL_DISPATCH(second_moments)
  ({narrow.map, narrow.scale.data(), result.shift.data()}, centre.data(), covariance.data(),
   threads);
  for (double& sum : centre) sum /= count;
  for (size_t i = 0; i < inputs; ++i) {
    double* row = &covariance[i * inputs];
    squares[i] = row[i] / count;
    for (size_t j = 0; j < inputs; ++j) row[j] = row[j] / count - centre[i] * centre[j];
  }
  for (size_t c = 0; c < outputs; ++c) {
    const float* weights = matrix + c * inputs;
    double* scatter = &result.scatter[c * inputs];
    for (size_t i = 0; i < inputs; ++i) {
      for (size_t j = 0; j < inputs; ++j) scatter[j] += weights[i] * covariance[i * inputs + j];
    }
    double mean = 0, variance = 0, terms = 0;
    for (size_t i = 0; i < inputs; ++i) {
      mean += weights[i] * centre[i];
      variance += weights[i] * scatter[i];
      terms += weights[i] * squares[i] * weights[i];
      taken[c] += weights[i] * (double{narrow.shift[i]} - result.shift[i]);
    }
    if (!(std::isfinite(terms) && terms <= kMostCancellation * variance)) return std::nullopt;
    statistics.mean[c] = mean;
    statistics.variance[c] = variance;
  }
  offset = taken;
  return result;
}

void add_expansion_gradient(const Value& wide, const std::vector<double>& products,
                            const NormTerms& terms, float* to) {
  const Unstored& unstored = *wide.unstored;
  const size_t inputs = products.size() / wide.map.channels;
  const double count = wide.map.batch * wide.map.pixels();
  for (size_t at = 0, c = 0; at < products.size(); ++c) {
    for (size_t i = 0; i < inputs; ++i, ++at) {
      double sum = wide.scale[c] * products[at];
      if (!unstored.scatter.empty()) {
        sum +=
            count * (terms.slope[c] * unstored.scatter[at] + terms.offset[c] * unstored.centre[i]);
      }
      to[at] += sum;
    }
  }
}

void add_through_statistics(const Expansion& expansion, const Value& wide, const NormTerms& terms,
                            const Map& target, int threads) {
  const int inputs = target.channels;
  std::vector<double> matrix(inputs * inputs), shift(padded(inputs));
  for (int64_t c = 0; c < wide.map.channels; ++c) {
    const float* weights = expansion.matrix + c * inputs;
    const double slope = terms.slope[c], constant = terms.offset[c] - slope * wide.mean[c];
    for (int i = 0; i < inputs; ++i) {
      const double factor = slope * weights[i];
      for (int j = 0; j < inputs; ++j) matrix[i * inputs + j] += factor * weights[j];
      shift[i] += constant * weights[i];
    }
  }
  const std::vector<float> rounded_matrix(matrix.begin(), matrix.end());
  const std::vector<float> rounded_shift(shift.begin(), shift.end());
  OGL_DISPATCH(add_product)(expansion.input, rounded_matrix.data(), rounded_shift.data(), target,
                            threads);
}

}  // namespace ogl::layers
