// Normalisation, activation, a window and the output's statistics, in one pass over memory.
#include "cpu/isa/layers/sweep.h"

namespace ogl::cpu::OGL_ISA {
namespace {

// Copies a chunk to the output. Sums are taken about the image's first pixel, because plain sums of
// squares lose the variance of a channel whose mean is large.
void emit(const Sweep& sweep, int64_t image, int64_t first, int count, const float* chunk,
          float* moments) {
  const int64_t step = sweep.out_lanes, pitch = sweep.out.pitch;
  const int stride = layers::padded(sweep.out.channels);
  for_channels(sweep.out.channels, [&](int channel, auto lanes) {
    const float* from = chunk + channel;
    float* to = sweep.out.at(image, first) + channel;
    float* pivots = moments ? moments + image * 3 * stride + channel : nullptr;
    const Floats pivot = load(first == 0 || !moments ? from : pivots);
    Floats sum = {}, squares = {}, other_sum = {}, other_squares = {};
    const auto take = [&](Floats& total, Floats& total_squares) {
      const Floats value = load(from), distance = value - pivot;

      lanes.write(to, value);
      total += distance;
      total_squares += distance * distance;
      from += step, to += pitch;
    };
    for (int pair = 0; pair < count / 2; ++pair) take(sum, squares), take(other_sum, other_squares);
    if (count % 2) take(sum, squares);
    if (!moments) return;
    store(pivots, pivot);
    store(pivots + stride, sum + other_sum + (first ? load(pivots + stride) : Floats{}));
    store(pivots + 2 * stride,
          squares + other_squares + (first ? load(pivots + 2 * stride) : Floats{}));
  });
}

}  // namespace

void window_forward(const layers::WindowPass& pass, float* moments, int threads) {
  const Sweep sweep(pass);
  const layers::Window& window = pass.window;
  const layers::Map &in = sweep.in, &out = sweep.out;

  const layers::Buffer matrix(sweep.matrix_size);
  std::fill_n(matrix.data(), sweep.matrix_size, 0.f);
  for_packed(sweep.matrix_rows, out.channels, [&](int64_t row, int column, int64_t index) {
    matrix.data()[index] = pass.matrix[column * sweep.matrix_rows + row];
  });

  const int parts = count_parts(in.batch, threads);
  const int64_t filtered_size = int64_t{sweep.chunk_pixels} * sweep.in_lanes;
  const int64_t result_size = int64_t{sweep.chunk_pixels} * sweep.out_lanes;
  const int64_t part_size = sweep.ring_size + filtered_size + result_size + kGap;
  const layers::Buffer workspace(parts * part_size);

  for_parts(in.batch, parts, [&](int part, int64_t first_image, int64_t end_image) {
    float* ring = workspace.data() + part * part_size;
    float* filtered = ring + sweep.ring_size;
    float* result = window.has_matrix() ? filtered + filtered_size : filtered;
    sweep.clear_ring(ring);
    Lookahead ahead;
    for (Chunk chunk = sweep.first_chunk(first_image), next; chunk.image < end_image;
         chunk = next) {
      next = sweep.next_chunk(chunk);
      ahead.restart();
      ahead.add(out, chunk.image, chunk.first, chunk.end);
      ahead.add(in, next.image, next.first_input, next.end_input);
      const int first = chunk.first, end = chunk.end;
      const int count = (end - first) * out.width;
      for (int row = chunk.first_input; row < chunk.end_input; ++row) {
        sweep.stage_row(chunk.image, row, ring);
      }
      for (int row = first; row < end && !window.is_dense(); ++row) {
        float* to = filtered + int64_t{row - first} * out.width * sweep.in_lanes;
        (window.has_depthwise() ? depthwise_forward : pool_forward)(sweep, row, ring, to, ahead);
      }
      if (window.has_matrix()) {
        multiply<false>(
            window.is_dense() ? sweep.patches(ring, first) : sweep.input_chunk(filtered), count,
            window.taps(), in.channels, matrix.data(), out.channels, sweep.output_chunk(result),
            ahead);
      }
      emit(sweep, chunk.image, int64_t{first} * out.width, count, result, moments);
    }
  });
}

}  // namespace ogl::cpu::OGL_ISA
