// An activation that no window follows: alone, gated per image and channel, or averaged.
#include <vector>

#include "cpu/isa/layers/activation.h"
#include "cpu/isa/layers/doubles.h"

namespace ogl::cpu::OGL_ISA {
namespace {

using layers::Map;

template <typename Lanes>
Floats gate_of(const layers::ElementPass& pass, int64_t image, int channel, Lanes lanes) {
  return pass.gate.data ? lanes.read(pass.gate.at(image, 0) + channel) : broadcast(1.f);
}

// A float64 sum for each image and channel.
class Totals {
 public:
  explicit Totals(const Map& target)
      : target_(target),
        stride_(layers::padded(target.channels)),
        values_(target.data ? target.batch * stride_ : 0) {}

  void add(int64_t image, int channel, Floats sum) {
    if (target_.data) add_to(&values_[image * stride_ + channel], sum);
  }

  void write(double factor) const {
    for (int64_t image = 0; target_.data && image < target_.batch; ++image) {
      float* to = target_.at(image, 0);
      for (int c = 0; c < target_.channels; ++c) to[c] = factor * values_[image * stride_ + c];
    }
  }

 private:
  const Map target_;
  const int stride_;
  std::vector<double> values_;
};

[[gnu::flatten]] void forward_piece(const layers::ElementPass& pass, const Map& output,
                                    Totals& means, int64_t image, int64_t first, int64_t pixels) {
  const Map in = pass.input.map;
  const int64_t pitch = output.pitch;
  with_activation(pass.activation, [&](auto activation) {
    for_channels(in.channels, [&](int channel, auto lanes) {
      const Floats scale = load(pass.input.scale + channel);
      const Floats shift = load(pass.input.shift + channel);
      const float* from = in.at(image, first) + channel;
      if (pass.averages) {
        Floats sum = {};
        for (int64_t p = 0; p < pixels; ++p, from += in.pitch) {
          prefetch(from, pixels * in.pitch);
          sum += activation.apply(lanes.read(from) * scale + shift);
        }
        return means.add(image, channel, sum);
      }
      const Floats gate = gate_of(pass, image, channel, lanes);
      float* to = output.at(image, first) + channel;
      for (int64_t p = 0; p < pixels; ++p, from += in.pitch, to += pitch) {
        prefetch(from, pixels * in.pitch);
        prefetch(to, pixels * pitch);
        lanes.write(to, gate * activation.apply(lanes.read(from) * scale + shift));
      }
    });
  });
}

[[gnu::flatten]] void backward_piece(const layers::ElementPass& pass,
                                     const layers::ElementGradients& gradients, Totals& gates,
                                     int64_t image, int64_t first, int64_t pixels) {
  const Map in = pass.input.map, target = gradients.input, base = gradients.base;
  const int64_t step = pass.averages ? 0 : gradients.upstream.pitch;
  const float share = pass.averages ? 1.f / in.pixels() : 1.f;
  const bool gate_learns = gradients.gate.data != nullptr;
  const int stride = layers::padded(in.channels);
  with_activation(pass.activation, [&](auto activation) {
    for_channels(in.channels, [&](int channel, auto lanes) {
      const Floats scale = load(pass.input.scale + channel);
      const Floats shift = load(pass.input.shift + channel);
      const Floats mean = load(gradients.input_mean + channel);
      const Floats factor = gate_of(pass, image, channel, lanes) * share;
      const float* from = in.at(image, first) + channel;
      const float* upstream = gradients.upstream.at(image, 0) + first * step + channel;
      float* to = target.at(image, first) + channel;
      Floats sum = {}, product = {}, of_gate = {};
      for (int64_t p = 0; p < pixels; ++p, from += in.pitch, upstream += step, to += target.pitch) {
        prefetch(from, pixels * in.pitch);
        prefetch(to, pixels * target.pitch);
        const Floats raw = lanes.read(from), x = raw * scale + shift;
        const Floats arrived = lanes.read(upstream);
        if (gate_learns) of_gate += arrived * activation.apply(x);
        Floats value = activation.backward(x, arrived * factor);
        if (base.data) value += lanes.read(base.at(image, first + p) + channel);
        lanes.write(to, value);
        sum += value;
        product += value * (raw - mean);
      }
      gates.add(image, channel, of_gate);
      if (gradients.input_sums == nullptr) return;
      double* sums = gradients.input_sums + image * 2 * stride + channel;
      add_to(sums, sum);
      add_to(sums + stride, product);
    });
  });
}

}  // namespace

void element_forward(const layers::ElementPass& pass, const Map& output, int threads) {
  Totals means(pass.averages ? output : Map{});
  for_pieces(pass.input.map, threads, [&](int64_t image, int64_t first, int64_t pixels) {
    forward_piece(pass, output, means, image, first, pixels);
  });
  means.write(1.0 / pass.input.map.pixels());
}

void element_backward(const layers::ElementPass& pass, const layers::ElementGradients& gradients,
                      int threads) {
  Totals gates(gradients.gate);
  for_pieces(pass.input.map, threads, [&](int64_t image, int64_t first, int64_t pixels) {
    backward_piece(pass, gradients, gates, image, first, pixels);
  });
  gates.write(1);
}

}  // namespace ogl::cpu::OGL_ISA
