#include "cpu/isa/layers/expansion.h"

#include "cpu/isa/layers/doubles.h"
#include "cpu/isa/layers/packing.h"

namespace ogl::cpu::OGL_ISA {
namespace {

using layers::Map;

constexpr int kRunPixels = 96;  // also the most that one float32 sum covers

// Writes `count` pixels of a term, in whole vectors.
void stage(const layers::Term& term, int64_t image, int64_t first, int count, float* staged) {
  const int64_t pitch = term.map.pitch, step = whole_vectors(term.map.channels);
  for_channels(term.map.channels, [&](int channel, auto lanes) {
    const Floats scale = load(term.scale + channel), shift = load(term.shift + channel);
    const float* from = term.map.at(image, first) + channel;
    float* to = staged + channel;
    for (int p = 0; p < count; ++p, from += pitch, to += step) {
      prefetch(from, count * pitch);
      store(to, lanes.read(from) * scale + shift);
    }
  });
}

// `target = staged + shift + base`. The last two may be absent.
void deliver(const float* staged, int count, int channels, const float* shift, Row base,
             Row target) {
  const int64_t step = whole_vectors(channels);
  for_channels(channels, [&](int channel, auto lanes) {
    const Floats constant = shift ? load(shift + channel) : Floats{};
    float* to = target.data + channel;
    for (int p = 0; p < count; ++p, to += target.pitch) {
      prefetch(to, count * target.pitch);
      Floats value = load(staged + p * step + channel) + constant;
      if (base.data) value += lanes.read(base.data + p * base.pitch + channel);
      lanes.write(to, value);
    }
  });
}

// Calls `visit(part, image, first pixel, pixels)`.
template <typename Visit>
void for_runs(const Map& map, int parts, Visit visit) {
  for_parts(map.batch, parts, [&](int part, int64_t image, int64_t end) {
    for (; image < end; ++image) {
      for (int64_t first = 0; first < map.pixels(); first += kRunPixels) {
        visit(part, image, first, std::min<int64_t>(kRunPixels, map.pixels() - first));
      }
    }
  });
}

}  // namespace

WideRows::WideRows(const layers::WindowPass& pass, const layers::WindowGradients* gradients,
                   int kept)
    : input_(pass.expansion.input),
      gradients_(gradients),
      width_(input_.map.width),
      kept_(kept),
      narrow_channels_(input_.map.channels),
      wide_channels_(pass.input.map.channels),
      narrow_lanes_(whole_vectors(narrow_channels_)),
      wide_lanes_(whole_vectors(wide_channels_)),
      narrow_size_(int64_t{width_} * narrow_lanes_),
      wide_size_(int64_t{width_} * wide_lanes_),
      matrix_size_(int64_t{narrow_lanes_} * wide_lanes_),
      narrow_offsets_(evenly_spaced(width_, narrow_lanes_)),
      wide_offsets_(evenly_spaced(width_, wide_lanes_)),
      memory_(1, (kept + 1) * (narrow_size_ + wide_size_) + 3 * matrix_size_),
      narrow_(memory_.of(0)),
      wide_(narrow_ + kept * narrow_size_),
      matrix_(wide_ + kept * wide_size_),
      gradient_(matrix_ + matrix_size_),
      narrow_gradient_(gradient_ + wide_size_),
      back_matrix_(narrow_gradient_ + narrow_size_),
      products_(back_matrix_ + matrix_size_) {
  // A row that no window reads is never computed, but its gradient of zero is still sent back.
  if (gradients) std::fill(narrow_, products_ + matrix_size_, 0.f);
  pack_transposed(pass.expansion.matrix, narrow_channels_, wide_channels_, matrix_, 1);
  if (!gradients) return;
  pack(gradients->back_matrix, narrow_channels_, wide_channels_, narrow_channels_, back_matrix_, 1);
}

Row WideRows::compute(int64_t image, int row, Lookahead& ahead) const {
  float* narrow = narrow_ + row % kept_ * narrow_size_;
  stage(input_, image, int64_t{row} * width_, width_, narrow);
  multiply<false>({narrow, narrow_offsets_.data()}, width_, 1, narrow_channels_, matrix_,
                  wide_channels_, {values(row).data, wide_offsets_.data()}, ahead);
  return values(row);
}

void WideRows::send_back(int64_t image, int row, Lookahead& ahead) const {
  add_matrix_gradient({narrow_ + row % kept_ * narrow_size_, narrow_offsets_.data()}, width_, 1,
                      narrow_channels_, gradient_, wide_channels_, products_, ahead);
  if (gradients_->input.data == nullptr) return;
  multiply<false>({gradient_, wide_offsets_.data()}, width_, 1, wide_channels_, back_matrix_,
                  narrow_channels_, {narrow_gradient_, narrow_offsets_.data()}, ahead);
  deliver(narrow_gradient_, width_, narrow_channels_, nullptr, row_of(gradients_->base, image, row),
          row_of(gradients_->input, image, row));
}

void WideRows::add_products() const {
  unpack_sum(products_, 1, 0, narrow_channels_, wide_channels_, matrix_, 1);
  for (int i = 0; i < narrow_channels_ * wide_channels_; ++i) gradients_->products[i] += matrix_[i];
}

std::vector<std::unique_ptr<WideRows>> wide_rows(const layers::WindowPass& pass,
                                                 const layers::WindowGradients* gradients, int kept,
                                                 int parts) {
  std::vector<std::unique_ptr<WideRows>> rows(parts);
  for (auto& each : rows) {
    if (pass.expansion.matrix) each = std::make_unique<WideRows>(pass, gradients, kept);
  }
  return rows;
}

void second_moments(const layers::Term& term, double* sums, double* products, int threads) {
  const int channels = term.map.channels, lanes = whole_vectors(channels);
  const int parts = count_parts(term.map.batch, threads);
  // A thread has a packed matrix and then a row of sums, in float32 for a run and float64 for all.
  const int64_t matrix_size = channels * lanes, totals_size = matrix_size + lanes;
  const ThreadMemory memory(parts, matrix_size + kRunPixels * lanes + 2 * totals_size);
  const auto totals_of = [&](int part) {
    return reinterpret_cast<double*>(memory.of(part) + matrix_size + kRunPixels * lanes);
  };
  for (int part = 0; part < parts; ++part) {
    std::fill_n(memory.of(part), matrix_size, 0.f);
    std::fill_n(totals_of(part), totals_size, 0.0);
  }
  const std::vector<int32_t> offsets = evenly_spaced(kRunPixels, lanes);
  for_runs(term.map, parts, [&](int part, int64_t image, int64_t first, int count) {
    float *matrix = memory.of(part), *staged = matrix + matrix_size;
    double* total = totals_of(part);
    Lookahead idle;
    stage(term, image, first, count, staged);
    add_matrix_gradient({staged, offsets.data()}, count, 1, channels, staged, channels, matrix,
                        idle);
    for (int64_t i = 0; i < matrix_size; i += kLanes) {
      add_to(total + i, load(matrix + i));
      store(matrix + i, Floats{});
    }
    for (int channel = 0; channel < lanes; channel += kLanes) {
      Floats sum = {};
      for (int p = 0; p < count; ++p) sum += load(staged + p * lanes + channel);
      add_to(total + matrix_size + channel, sum);
    }
  });
  for (int part = 0; part < parts; ++part) {
    const double* total = totals_of(part);
    for_panels(channels, [&](int first, int vectors) {
      const int width = vectors * kLanes;
      for (int j = first; j < std::min(first + width, channels); ++j) {
        sums[j] += total[matrix_size + j];
        for (int i = 0; i < channels; ++i) {
          products[i * channels + j] += total[channels * first + i * width + j - first];
        }
      }
    });
  }
}

void add_product(const layers::Term& term, const float* matrix, const float* shift,
                 const Map& target, int threads) {
  const int channels = term.map.channels, lanes = whole_vectors(channels);
  const int parts = count_parts(target.batch, threads), run_size = kRunPixels * lanes;
  const layers::Buffer packed(channels * lanes);
  const ThreadMemory memory(parts, 2 * run_size);
  pack(matrix, channels, channels, channels, packed.data(), 1);
  const std::vector<int32_t> offsets = evenly_spaced(kRunPixels, lanes);
  for_runs(target, parts, [&](int part, int64_t image, int64_t first, int count) {
    float *staged = memory.of(part), *product = staged + run_size;
    Lookahead idle;
    stage(term, image, first, count, staged);
    multiply<false>({staged, offsets.data()}, count, 1, channels, packed.data(), channels,
                    {product, offsets.data()}, idle);
    const Row row{target.at(image, first), target.pitch};
    deliver(product, count, channels, shift, row, row);
  });
}

}  // namespace ogl::cpu::OGL_ISA
