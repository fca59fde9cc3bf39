// The sum at a node, and the two sums that batch norm's backward pass needs.
#include "cpu/isa/layers/doubles.h"

namespace ogl::cpu::OGL_ISA {

void sum_terms(const layers::Term* terms, int count, const layers::Map& output, int threads) {
  for_pieces(output, threads, [&](int64_t image, int64_t first, int64_t pixels) {
    for (int64_t p = 0; p < pixels && count == 0; ++p) {
      std::fill_n(output.at(image, first + p), output.channels, 0.f);
    }
    for (int index = 0; index < count; ++index) {
      const layers::Term& term = terms[index];
      const float factor = term.sample_scale ? term.sample_scale[image] : 1.f;
      const int64_t pitch = term.map.pitch, output_pitch = output.pitch;
      with_flag(index > 0, [&](auto add) {
        for_channels(output.channels, [&](int channel, auto lanes) {
          const Floats scale = load(term.scale + channel) * factor;
          const Floats shift = load(term.shift + channel) * factor;
          const float* from = term.map.at(image, first) + channel;
          float* to = output.at(image, first) + channel;
          for (int64_t p = 0; p < pixels; ++p, from += pitch, to += output_pitch) {
            prefetch(from, pixels * pitch);
            if (!add) prefetch(to, pixels * output_pitch);
            const Floats value = lanes.read(from) * scale + shift;
            lanes.write(to, add ? lanes.read(to) + value : value);
          }
        });
      });
    }
  });
}

void gradient_sums(const layers::Map& gradient, const layers::Map& value, const float* mean,
                   double* sums, int threads) {
  const int stride = layers::padded(value.channels);
  const int64_t pitch = value.pitch, gradient_pitch = gradient.pitch;
  for_pieces(value, threads, [&](int64_t image, int64_t first, int64_t pixels) {
    for_channels(value.channels, [&](int channel, auto lanes) {
      const Floats centre = load(mean + channel);
      const float* upstream = gradient.at(image, first) + channel;
      const float* from = value.at(image, first) + channel;
      Floats sum = {}, product = {};
      for (int64_t p = 0; p < pixels; ++p, upstream += gradient_pitch, from += pitch) {
        prefetch(upstream, pixels * gradient_pitch);
        prefetch(from, pixels * pitch);
        const Floats factor = lanes.read(upstream);
        sum += factor;
        product += factor * (lanes.read(from) - centre);
      }
      double* to = sums + image * 2 * stride + channel;
      add_to(to, sum);
      add_to(to + stride, product);
    });
  });
}

}  // namespace ogl::cpu::OGL_ISA
