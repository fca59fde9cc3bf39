// A window sweeps each image in chunks of a few output rows. The input rows that a chunk needs wait
// in a small ring, already normalised, rectified and padded, so that they stay in the cache.
#pragma once

#include <limits>
#include <vector>

#include "cpu/isa/layers/channels.h"
#include "cpu/isa/layers/matrix.h"
#include "layers/buffer.h"

namespace ogl::cpu::OGL_ISA {

constexpr int kWidestDepthwise = 7;

// The ring rows under one output row, as offsets. Rows outside [first, end) are padding.
struct RowsUnder {
  int first, end;
  int64_t offsets[kWidestDepthwise];
};

// Output rows [first, end) of an image, and the input rows that they are the first to read.
struct Chunk {
  int64_t image;
  int first, end, first_input, end_input;
};

class Sweep {
 public:
  explicit Sweep(const layers::WindowPass& pass);

  Chunk first_chunk(int64_t image) const { return chunk_from(image, 0, 0); }
  Chunk next_chunk(const Chunk& chunk) const {
    return chunk.end == out.height ? first_chunk(chunk.image + 1)
                                   : chunk_from(chunk.image, chunk.end, chunk.end_input);
  }
  int64_t row_offset(int row) const { return row % ring_rows * row_size; }
  RowsUnder rows_under(int output_row) const;
  // The taps of a dense window, from the given output row on.
  Pixels patches(float* ring, int output_row) const {
    return {ring, patch_offsets_.data() + int64_t{output_row} * out.width, out.pixels()};
  }
  Pixels input_chunk(float* data) const { return {data, input_offsets_.data()}; }
  Pixels output_chunk(float* data) const { return {data, output_offsets_.data()}; }

  void clear_ring(float* ring) const;
  void stage_row(Row source, int row, float* ring) const;
  // Where `channel` of input column 0 is in a ring row.
  int64_t column_start(int channel) const {
    return window.padding * pixel_stride + channel / kLanes * block_stride;
  }

  const layers::Window window;
  const layers::Term input;
  const layers::Map in, out;
  const int in_lanes, out_lanes;  // channels, rounded up to whole vectors
  const int chunk_rows, chunk_pixels, ring_rows, ring_width;
  // Dense windows keep a pixel's channels together. The others keep a vector of channels together
  // along the row, which gives their inner loops constant offsets.
  const int64_t pixel_stride, block_stride, row_size;
  const int64_t ring_size;  // a dense window's last row stands for all padding rows

  const int64_t matrix_rows, matrix_size, depthwise_size;
  const layers::Buffer depthwise;  // [vector of channels][ky][kx][lane]

  // Calls `visit(index in torch's layout, index in ours)` for each depthwise weight.
  template <typename Visit>
  void for_depthwise(Visit visit) const {
    const int area = window.has_depthwise() ? window.kernel * window.kernel : 0;
    for (int64_t c = 0; c < in.channels; ++c) {
      for (int tap = 0; tap < area; ++tap) {
        visit(c * area + tap, (c / kLanes * area + tap) * kLanes + c % kLanes);
      }
    }
  }

 private:
  Chunk chunk_from(int64_t image, int first, int first_input) const {
    const int end = std::min(first + chunk_rows, out.height);
    const int end_input = (end - 1) * window.stride + window.span() - window.padding;
    return {image, first, end, first_input, std::clamp(end_input, 0, in.height)};
  }

  std::vector<int32_t> patch_offsets_, input_offsets_, output_offsets_;
};

// Each handles one output row. `out` and `gradient` hold its pixels in whole vectors.
void depthwise_forward(const Sweep& sweep, int row, const float* ring, float* out,
                       Lookahead& ahead);
void depthwise_backward(const Sweep& sweep, int row, const float* ring, const float* gradient,
                        float* ring_gradient, float* weight_gradient, Lookahead& ahead);
void pool_forward(const Sweep& sweep, int row, const float* ring, float* out, Lookahead& ahead);
void pool_backward(const Sweep& sweep, int64_t image, int row, const float* ring,
                   const float* gradient, float* ring_gradient, Lookahead& ahead);

}  // namespace ogl::cpu::OGL_ISA
