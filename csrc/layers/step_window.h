// A step's window as the kernels take it, in both directions.
#pragma once

#include "layers/expansion.h"
#include "layers/joining.h"
#include "layers/weights.h"

namespace ogl::layers {

class StepWindow {
 public:
  StepWindow(const Plan& plan, const Step& step, const Tensors& tensors, int threads)
      : input(plan.values[step.operands[0].value]),
        output(plan.values[step.result]),
        expanding(input.unstored ? &step - 1 : nullptr),
        joined(step.unit->window, input.map, threads) {
    weights_.emplace(*step.unit, tensors, input.map, output.map);
    pass = {step.unit->window, joined(input.term()), joined(output.map), weights_->depthwise(),
            weights_->matrix()};
    if (!expanding) return;
    const Value& narrow = plan.values[expanding->operands[0].value];
    expansion_weights_.emplace(*expanding->unit, tensors, narrow.map, input.map);
    pass.expansion = {{narrow.map, narrow.scale.data(), input.unstored->shift.data()},
                      expansion_weights_->matrix()};
  }

  const Value &input, &output;
  const Step* const expanding;  // the step before, if this one computes that result
  const Joining joined;
  WindowPass pass;

 private:
  std::optional<UnitWeights> weights_, expansion_weights_;
};

}  // namespace ogl::layers
