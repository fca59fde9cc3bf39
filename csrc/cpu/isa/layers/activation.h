// Activations and their derivatives, with torch's choices at the kinks. NaN passes through.
#pragma once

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

struct HardSwish {
  static Floats apply(Floats x) {
    const Floats gate = Relu::apply(x * (1.f / 6) + 0.5f);
    return x * (gate > 1.f ? broadcast(1.f) : gate);
  }
  static Floats backward(Floats x, Floats gradient) {
    return x <= -3.f ? Floats{} : x < 3.f ? gradient * (x * (1.f / 3) + 0.5f) : gradient;
  }
};

template <typename Visit>
inline void with_activation(layers::Activation activation, Visit visit) {
  if (activation == layers::Activation::kNone) visit(NoActivation{});
  if (activation == layers::Activation::kRelu) visit(Relu{});
  if (activation == layers::Activation::kHardSwish) visit(HardSwish{});
  if (activation == layers::Activation::kRelu6) visit(Relu6{});
}

}  // namespace ogl::cpu::OGL_ISA
