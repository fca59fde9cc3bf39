// The update of one weight under SGD and AdamW, before any projection. Shared by the CPU and CUDA.
// The twin is ogl_ext/kernels/rules.py.
#pragma once

#include "ogl/descriptors.h"

namespace ogl {

OGL_SHARED Settings resolved(Settings settings) {
  if (settings.lr_on_device != nullptr) settings.lr = *settings.lr_on_device;
  return settings;
}

// Advances `velocity`, and returns what plain SGD would subtract from the weight.
OGL_SHARED float sgd_update(const Settings& settings, float gradient, float weight,
                            float& velocity) {
  const float direction = fused(settings.weight_decay, weight, gradient);
  velocity = fused(settings.momentum, velocity, direction);
  return settings.lr *
         (settings.nesterov ? fused(settings.momentum, velocity, direction) : velocity);
}

OGL_SHARED bool counts_steps(const Context& context) {
  return context.mode == Mode::kStep && context.rule == Rule::kAdamW;
}

// Adam's bias corrections, which depend on how many steps a tensor has taken.
struct Corrections {
  float rate;        // lr / (1 − β₁ᵗ)
  float root_scale;  // 1 / √(1 − β₂ᵗ)
};

OGL_SHARED Corrections corrections_of(const Settings& settings, float earlier_steps) {
  const float steps = earlier_steps + 1;
  return {settings.lr / -expm1f(steps * settings.first.log_beta),
          1 / sqrtf(-expm1f(steps * settings.second.log_beta))};
}

// Advances both moments, and returns what plain AdamW would subtract from the weight.
OGL_SHARED float adamw_update(const Settings& settings, Corrections corrections, float gradient,
                              float weight, float& first, float& second) {
  first = fused(settings.first.complement, gradient, settings.first.beta * first);
  second = fused(settings.second.complement * gradient, gradient, settings.second.beta * second);
  const float divisor = fused(sqrtf(second), corrections.root_scale, settings.eps);
  return fused(settings.lr * settings.weight_decay, weight, corrections.rate * first / divisor);
}

}  // namespace ogl
