// The backward pass of window_forward and of the batch norm after it, in one pass over memory.
// The depthwise result is computed again, which is faster than storing it and reading it back.
#include "cpu/isa/layers/activation.h"
#include "cpu/isa/layers/doubles.h"
#include "cpu/isa/layers/expansion.h"
#include "cpu/isa/layers/packing.h"
#include "cpu/isa/layers/sweep.h"
#include "cpu/thread_memory.h"

namespace ogl::cpu::OGL_ISA {
namespace {

using layers::WindowGradients;

[[gnu::noinline]] void load_output_gradient(const Sweep& sweep, const WindowGradients& gradients,
                                            int64_t image, int64_t first, int count, float* chunk) {
  const int64_t step = sweep.out_lanes, pitch = sweep.out.pitch;
  const int64_t upstream_pitch = gradients.upstream.pitch;
  const float sample_scale = gradients.sample_scale ? gradients.sample_scale[image] : 1.f;
  for_channels(sweep.out.channels, [&](int channel, auto lanes) {
    const Floats gain = load(gradients.gain + channel) * sample_scale;
    const Floats slope = load(gradients.slope + channel), mean = load(gradients.mean + channel);
    const Floats offset = load(gradients.offset + channel);
    const float* upstream = gradients.upstream.at(image, first) + channel;
    const float* out = sweep.out.at(image, first) + channel;
    float* to = chunk + channel;
    for (int p = 0; p < count; ++p, upstream += upstream_pitch, out += pitch, to += step) {
      store(to, gain * lanes.read(upstream) + (slope * (lanes.read(out) - mean) + offset));
    }
  });
}

// A row of the input, its gradient's place, and what is added to that if its data is not null.
struct InputRow {
  Row values, gradient, base;
};

// Writes a finished row of the input's gradient through the activation, and clears its place.
[[gnu::noinline, gnu::flatten]] void retire_row(const Sweep& sweep,
                                                const WindowGradients& gradients, int64_t image,
                                                const InputRow row, float* ring_row) {
  const int64_t width = sweep.in.width, step = sweep.pixel_stride;
  const int stride = layers::padded(sweep.in.channels);
  const auto retire = [&](auto activation, auto has_base) {
    for_channels(sweep.in.channels, [&](int channel, auto lanes) {
      const Floats scale = load(sweep.input.scale + channel),
                   shift = load(sweep.input.shift + channel);
      const Floats mean = load(gradients.input_mean + channel);
      const float* in = row.values.data + channel;
      float* from = ring_row + sweep.column_start(channel);
      float* to = row.gradient.data + channel;
      Floats sum = {}, product = {};
      for (int64_t x = 0; x < width;
           ++x, in += row.values.pitch, from += step, to += row.gradient.pitch) {
        const Floats raw = lanes.read(in);
        Floats value = activation.backward(raw * scale + shift, load(from));
        store(from, Floats{});
        if constexpr (has_base) value += lanes.read(row.base.data + x * row.base.pitch + channel);
        lanes.write(to, value);
        sum += value;
        product += value * (raw - mean);
      }
      if (gradients.input_sums == nullptr) return;
      double* sums = gradients.input_sums + image * 2 * stride + channel;
      add_to(sums, sum);
      add_to(sums + stride, product);
    });
  };
  with_activation(sweep.window.activation, [&](auto activation) {
    with_flag(row.base.data != nullptr, [&](auto has_base) { retire(activation, has_base); });
  });
}

// One thread's memory.
struct Workspace {
  float *ring_gradient, *matrix_gradient, *depthwise_gradient;  // these start at zero
  float *ring, *filtered, *filtered_gradient, *output_gradient;
  int64_t size = 0;

  Workspace(const Sweep& sweep, float* memory) {
    const auto take = [&](int64_t floats) {
      size += floats;
      return memory ? memory + size - floats : nullptr;
    };
    ring_gradient = take(sweep.ring_size);
    matrix_gradient = take(sweep.matrix_size);
    depthwise_gradient = take(sweep.depthwise_size);
    ring = take(sweep.ring_size);
    filtered = take(int64_t{sweep.chunk_pixels} * sweep.in_lanes);
    filtered_gradient = take(int64_t{sweep.chunk_pixels} * sweep.in_lanes);
    output_gradient = take(int64_t{sweep.chunk_pixels} * sweep.out_lanes);
  }
};

// Takes the output gradient of rows [first, end) back to the weights and the ring.
void backward_chunk(const Sweep& sweep, const Workspace& work, const float* transposed,
                    bool to_input, const Chunk& chunk, Lookahead& ahead) {
  const int first = chunk.first, end = chunk.end;
  const layers::Window& window = sweep.window;
  const int count = (end - first) * sweep.out.width;
  const int inputs = sweep.in.channels, outputs = sweep.out.channels;
  const Pixels output_gradient = sweep.output_chunk(work.output_gradient);
  if (window.is_dense()) {
    add_matrix_gradient(sweep.patches(work.ring, first), count, window.taps(), inputs,
                        work.output_gradient, outputs, work.matrix_gradient, ahead);
    Pixels to = sweep.patches(work.ring_gradient, first);
    for (int tap = 0; tap < window.taps() && to_input; ++tap, to.offsets += to.tap_stride) {
      multiply<true>(output_gradient, count, 1, outputs,
                     transposed + int64_t{tap} * outputs * sweep.in_lanes, inputs, to, ahead);
    }
    return;
  }
  const int64_t row_size = int64_t{sweep.out.width} * sweep.in_lanes;
  const float* gradient = work.output_gradient;
  if (window.has_matrix()) {
    for (int row = first; row < end; ++row) {
      depthwise_forward(sweep, row, work.ring, work.filtered + (row - first) * row_size, ahead);
    }
    add_matrix_gradient(sweep.input_chunk(work.filtered), count, 1, inputs, work.output_gradient,
                        outputs, work.matrix_gradient, ahead);
    multiply<false>(output_gradient, count, 1, outputs, transposed, inputs,
                    sweep.input_chunk(work.filtered_gradient), ahead);
    gradient = work.filtered_gradient;
  }
  for (int row = first; row < end; ++row, gradient += row_size) {
    if (window.has_depthwise()) {
      depthwise_backward(sweep, row, work.ring, gradient, work.ring_gradient,
                         work.depthwise_gradient, ahead);
    } else {
      pool_backward(sweep, chunk.image, row, work.ring, gradient, work.ring_gradient, ahead);
    }
  }
}

void backward_images(const Sweep& sweep, const WindowGradients& gradients, const Workspace& work,
                     const float* transposed, const WideRows* wide, int64_t first_image,
                     int64_t end_image) {
  const layers::Map &in = sweep.in, &out = sweep.out;
  const bool to_input = wide || gradients.input.data != nullptr;
  Lookahead ahead;
  int retired = 0;
  for (Chunk chunk = sweep.first_chunk(first_image), next; chunk.image < end_image; chunk = next) {
    next = sweep.next_chunk(chunk);
    // Input rows above the next chunk's window are finished once this chunk is. Those that no
    // window reads find their place in the ring already cleared.
    const int finished =
        next.first == 0
            ? in.height
            : std::clamp(next.first * sweep.window.stride - sweep.window.padding, 0, in.height);
    ahead.restart();
    ahead.add(gradients.input, chunk.image, retired, finished);
    if (gradients.base.data != gradients.input.data) {
      ahead.add(gradients.base, chunk.image, retired, finished);
    }
    ahead.add(in, next.image, next.first_input, next.end_input);
    ahead.add(gradients.upstream, next.image, next.first, next.end);
    ahead.add(out, next.image, next.first, next.end);

    for (int row = chunk.first_input; row < chunk.end_input; ++row) {
      const Row source =
          wide ? wide->compute(chunk.image, row, ahead) : row_of(in, chunk.image, row);
      sweep.stage_row(source, row, work.ring);
    }
    load_output_gradient(sweep, gradients, chunk.image, int64_t{chunk.first} * out.width,
                         (chunk.end - chunk.first) * out.width, work.output_gradient);
    backward_chunk(sweep, work, transposed, to_input, chunk, ahead);
    for (int row = retired; row < finished && to_input; ++row) {
      const auto of = [&](const layers::Map& map) { return row_of(map, chunk.image, row); };
      retire_row(sweep, gradients, chunk.image,
                 wide ? InputRow{wide->values(row), wide->gradient(), {}}
                      : InputRow{of(in), of(gradients.input), of(gradients.base)},
                 work.ring_gradient + sweep.row_offset(row));
      if (wide) wide->send_back(chunk.image, row, ahead);
    }
    retired = next.first == 0 ? 0 : finished;
  }
}

}  // namespace

void window_backward(const layers::WindowPass& pass, const WindowGradients& gradients,
                     int threads) {
  const Sweep sweep(pass);
  const int inputs = sweep.in.channels, outputs = sweep.out.channels;

  // Per tap, a matrix from output channels to input channels.
  const int taps = pass.window.has_matrix() ? pass.window.taps() : 0;
  const int64_t tap_size = int64_t{outputs} * sweep.in_lanes;
  const layers::Buffer transposed(taps * tap_size);
  for (int64_t tap = 0; tap < taps; ++tap) {
    pack(pass.matrix + tap * inputs, sweep.matrix_rows, outputs, inputs,
         transposed.data() + tap * tap_size, threads);
  }

  const int parts = count_parts(sweep.in.batch, threads);
  const ThreadMemory memory(parts, Workspace(sweep, nullptr).size);
  const auto wide = wide_rows(pass, &gradients, sweep.ring_rows, parts);
  for_parts(sweep.in.batch, parts, [&](int part, int64_t first_image, int64_t end_image) {
    const Workspace work(sweep, memory.of(part));
    std::fill(work.ring_gradient, work.ring, 0.f);
    sweep.clear_ring(work.ring);
    backward_images(sweep, gradients, work, transposed.data(), wide[part].get(), first_image,
                    end_image);
  });

  const Workspace total(sweep, memory.of(0));
  if (pass.window.has_matrix()) {
    unpack_sum(total.matrix_gradient, parts, memory.step(), sweep.matrix_rows, outputs,
               gradients.matrix, threads);
  }
  for (int part = 1; part < parts; ++part) {
    for (float* sum = total.depthwise_gradient; sum < total.ring; ++sum)
      *sum += sum[part * memory.step()];
  }
  for (const auto& rows : wide) {
    if (rows) rows->add_products();
  }
  sweep.for_depthwise(
      [&](int64_t to, int64_t from) { gradients.depthwise[to] = total.depthwise_gradient[from]; });
}

}  // namespace ogl::cpu::OGL_ISA
