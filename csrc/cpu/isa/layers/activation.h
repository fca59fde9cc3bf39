// Activations and their derivatives, with torch's choices at the kinks. NaN passes through.
#pragma once

#include <limits>

#include "cpu/isa/layers/channels.h"

namespace ogl::cpu::OGL_ISA {

struct NoActivation {
  static Floats apply(Floats x) { return x; }
  static Floats backward(Floats, Floats gradient) { return gradient; }
};

struct Relu {
  static Floats apply(Floats x) { return Floats{} > x ? Floats{} : x; }
  static Floats backward(Floats x, Floats gradient) { return x <= 0.f ? Floats{} : gradient; }
};

struct Relu6 {
  static Floats apply(Floats x) { return x > 6.f ? broadcast(6.f) : Relu::apply(x); }
  static Floats backward(Floats x, Floats gradient) {
    return x >= 6.f ? Floats{} : Relu::backward(x, gradient);
  }
};

struct HardSigmoid {
  static Floats apply(Floats x) {
    const Floats ramp = Relu::apply(x * (1.f / 6) + 0.5f);
    return ramp > 1.f ? broadcast(1.f) : ramp;
  }
  static Floats backward(Floats x, Floats gradient) {
    return x <= -3.f ? Floats{} : x >= 3.f ? Floats{} : gradient * (1.f / 6);
  }
};

struct HardSwish {
  static Floats apply(Floats x) { return x * HardSigmoid::apply(x); }
  static Floats backward(Floats x, Floats gradient) {
    return x <= -3.f ? Floats{} : x < 3.f ? gradient * (x * (1.f / 3) + 0.5f) : gradient;
  }
};

// eˣ = 2ⁿ·eʳ, with |r| ≤ ln 2 / 2 and Taylor's series for eʳ. The relative error is below 3e-7.
inline Floats exponential(Floats x) {
  using Bits = uint32_t __attribute__((vector_size(sizeof(Floats))));
  constexpr float kRounder = 3 << 22;  // adding it leaves the nearest whole number in the low bits
  constexpr float kLimit = 87;
  const Floats bounded = x < -kLimit ? broadcast(-kLimit) : x;
  const Floats shifted = bounded * 1.44269504f + kRounder, n = shifted - kRounder;
  const Floats r = bounded - n * 0.693359375f + n * 2.12194440e-4f;  // ln 2, in two parts
  Floats series = r * (1.f / 720) + 1.f / 120;
  series = (((series * r + 1.f / 24) * r + 1.f / 6) * r + 0.5f) * r + 1.f;
  const auto power = reinterpret_cast<Floats>((reinterpret_cast<Bits>(shifted) + 127) << 23);
  return x > kLimit ? broadcast(std::numeric_limits<float>::infinity())
                    : (series * r + 1.f) * power;
}

struct Sigmoid {
  static Floats apply(Floats x) { return 1.f / (1.f + exponential(-x)); }
  static Floats backward(Floats x, Floats gradient) {
    const Floats gate = apply(x);
    return gradient * gate * (1.f - gate);
  }
};

struct Silu {
  static Floats apply(Floats x) { return x / (1.f + exponential(-x)); }
  static Floats backward(Floats x, Floats gradient) {
    const Floats gate = Sigmoid::apply(x);
    return gradient * gate * (1.f + x * (1.f - gate));
  }
};

template <typename Visit>
inline void with_activation(layers::Activation activation, Visit visit) {
  if (activation == layers::Activation::kNone) visit(NoActivation{});
  if (activation == layers::Activation::kRelu) visit(Relu{});
  if (activation == layers::Activation::kHardSwish) visit(HardSwish{});
  if (activation == layers::Activation::kRelu6) visit(Relu6{});
  if (activation == layers::Activation::kSilu) visit(Silu{});
  if (activation == layers::Activation::kSigmoid) visit(Sigmoid{});
  if (activation == layers::Activation::kHardSigmoid) visit(HardSigmoid{});
}

}  // namespace ogl::cpu::OGL_ISA
