// Normalisation, activation, a window and the output's statistics, in one pass over memory.
#include "cpu/isa/layers/expansion.h"
#include "cpu/isa/layers/moments.h"
#include "cpu/isa/layers/packing.h"
#include "cpu/isa/layers/sweep.h"
#include "cpu/thread_memory.h"

namespace ogl::cpu::OGL_ISA {
namespace {

// The most pixels that one float32 sum covers. Only the chunks of wide maps have more.
constexpr int kSummedPixels = 128;

// Copies pixels of a chunk to the output, and adds them to `moments` if those are given.
[[gnu::flatten]] void emit(const Sweep& sweep, int64_t image, int64_t first, int count,
                           const float* pixels, Moments* moments) {
  const int64_t step = sweep.out_lanes, pitch = sweep.out.pitch;
  const Moments::Weights weights = moments ? moments->admit(count) : Moments::Weights{};
  for_channels(sweep.out.channels, [&](int channel, auto lanes) {
    const float* from = pixels + channel;
    float* to = sweep.out.at(image, first) + channel;
    // Any pixel is a good pivot unless it is an outlier. Those at the edge more often are.
    const Floats pivot = load(from + count / 3 * step);
    PivotedSums sums = PivotedSums::about(pivot, from, step, count, [&](Floats value) {
      lanes.write(to, value);
      to += pitch;
    });
    if (!moments) return;
    if (sums.is_off_centre(count)) {  // the pixels are still in the cache
      const Floats mean = pivot + sums.sum / static_cast<float>(count);
      sums = PivotedSums::about(mean, from, step, count, [](Floats) {});
    }
    moments->add(channel, sums, weights);
  });
}

}  // namespace

void window_forward(const layers::WindowPass& pass, layers::Statistics* statistics, int threads) {
  const Sweep sweep(pass);
  const layers::Window& window = pass.window;
  const layers::Map &in = sweep.in, &out = sweep.out;

  const layers::Buffer matrix(sweep.matrix_size);
  if (window.has_matrix()) {
    pack_transposed(pass.matrix, sweep.matrix_rows, out.channels, matrix.data(), threads);
  }

  const int parts = count_parts(in.batch, threads);
  const int64_t filtered_size = int64_t{sweep.chunk_pixels} * sweep.in_lanes;
  const int64_t result_size = int64_t{sweep.chunk_pixels} * sweep.out_lanes;
  const int64_t moments_size = Moments::floats(out.channels);
  const ThreadMemory memory(parts, moments_size + sweep.ring_size + filtered_size + result_size);
  const auto moments_of = [&](int part) { return Moments(memory.of(part), out.channels); };
  const auto wide = wide_rows(pass, nullptr, 1, parts);

  for_parts(in.batch, parts, [&](int part, int64_t first_image, int64_t end_image) {
    Moments moments = moments_of(part);
    moments.clear();
    float* ring = memory.of(part) + moments_size;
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
        const Row source = wide[part] ? wide[part]->compute(chunk.image, row, ahead)
                                      : row_of(in, chunk.image, row);
        sweep.stage_row(source, row, ring);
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
      for (int done = 0; done < count; done += kSummedPixels) {
        emit(sweep, chunk.image, int64_t{first} * out.width + done,
             std::min(kSummedPixels, count - done), result + int64_t{done} * sweep.out_lanes,
             statistics ? &moments : nullptr);
      }
    }
  });
  if (!statistics) return;

  Moments total = moments_of(0);
  for (int part = 1; part < parts; ++part) total.add(moments_of(part));
  for (int channel = 0; channel < out.channels; ++channel) {
    statistics->mean[channel] = total.mean(channel);
    statistics->variance[channel] = total.variance(channel);
  }
}

}  // namespace ogl::cpu::OGL_ISA
