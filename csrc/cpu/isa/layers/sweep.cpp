#include "cpu/isa/layers/sweep.h"

#include "cpu/isa/layers/activation.h"

namespace ogl::cpu::OGL_ISA {
namespace {

// Enough to hide the cost of starting a tile, few enough to stay in the first-level cache.
constexpr int kChunkPixels = 64;

}  // namespace

Sweep::Sweep(const layers::WindowPass& pass)
    : window(pass.window),
      input(pass.input),
      in(pass.input.map),
      out(pass.output),
      in_lanes(whole_vectors(in.channels)),
      out_lanes(whole_vectors(out.channels)),
      chunk_rows(std::min(out.height, (kChunkPixels + out.width - 1) / out.width)),
      chunk_pixels(chunk_rows * out.width),
      ring_rows(std::min(
          in.height, (chunk_rows - 1) * window.stride + std::max(window.span(), window.stride))),
      ring_width(
          std::max(in.width + window.padding, (out.width - 1) * window.stride + window.span())),
      pixel_stride(window.is_dense() ? in_lanes : kLanes),
      block_stride(window.is_dense() ? kLanes : int64_t{ring_width} * kLanes),
      row_size(int64_t{ring_width} * in_lanes),
      ring_size((ring_rows + (window.is_dense() && !window.is_pointwise())) * row_size),
      matrix_rows(window.has_matrix() ? int64_t{window.taps()} * in.channels : 0),
      matrix_size(matrix_rows * out_lanes),
      depthwise_size(window.has_depthwise() ? int64_t{in_lanes} * window.kernel * window.kernel
                                            : 0),
      depthwise(depthwise_size),
      input_offsets_(evenly_spaced(chunk_pixels, in_lanes)),
      output_offsets_(evenly_spaced(chunk_pixels, out_lanes)) {
  std::fill_n(depthwise.data(), depthwise_size, 0.f);
  for_depthwise([&](int64_t from, int64_t to) { depthwise.data()[to] = pass.depthwise[from]; });
  if (!window.is_dense()) return;

  patch_offsets_.resize(window.taps() * out.pixels());
  int32_t* offset = patch_offsets_.data();
  const bool diagonal = window.kind == layers::Kind::kFactorized;
  for (int tap = 0; tap < window.taps(); ++tap) {
    const int ky = diagonal ? tap : tap / window.kernel, kx = tap % window.kernel;
    for (int y = 0; y < out.height; ++y) {
      const int row = y * window.stride + ky * window.dilation - window.padding;
      const int64_t start = row < 0 || row >= in.height ? ring_rows * row_size : row_offset(row);
      for (int x = 0; x < out.width; ++x) {
        *offset++ = start + (x * window.stride + kx * window.dilation) * pixel_stride;
      }
    }
  }
}

RowsUnder Sweep::rows_under(int output_row) const {
  RowsUnder rows{0, 0, {}};
  for (int ky = 0; ky < window.kernel; ++ky) {
    const int row = output_row * window.stride + ky * window.dilation - window.padding;
    if (row < 0) rows.first = ky + 1;
    if (row < in.height) rows.end = ky + 1;
    if (row >= 0) rows.offsets[ky] = row_offset(row);
  }
  return rows;
}

void Sweep::clear_ring(float* ring) const {
  const bool maximum = window.kind == layers::Kind::kMaxPool;
  std::fill_n(ring, ring_size, maximum ? -std::numeric_limits<float>::infinity() : 0.f);
}

[[gnu::flatten]] void Sweep::stage_row(Row source, int row, float* ring) const {
  float* target = ring + row_offset(row);
  const int64_t width = in.width, pitch = source.pitch, step = pixel_stride;

  with_activation(window.activation, [&](auto activation) {
    for_channels(in.channels, [&](int channel, auto lanes) {
      const Floats scale = load(input.scale + channel), shift = load(input.shift + channel);
      const float* from = source.data + channel;
      float* to = target + column_start(channel);
      for (int64_t x = 0; x < width; ++x, from += pitch, to += step) {
        store(to, activation.apply(lanes.read(from) * scale + shift));
      }
    });
  });
}

}  // namespace ogl::cpu::OGL_ISA
