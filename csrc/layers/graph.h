// A cell as the caller describes it, and the checked plan that the passes run.
#pragma once

#include <atomic>
#include <memory>
#include <optional>
#include <vector>

#include "layers/buffer.h"
#include "layers/kernels.h"
#include "tensor_view.h"

namespace ogl::layers {

// Inputs, weights and scales are named by their index in one list of tensors.
using Tensors = std::vector<TensorView>;
constexpr int kNone = -1;

struct BatchNorm {
  int weight = kNone, bias = kNone;
  std::optional<TensorView> running_mean, running_variance, batches_tracked;
  bool training = true;
  std::optional<double> momentum;  // none: a cumulative average
  double epsilon = 0;

  bool uses_batch() const { return training || !running_mean; }
};

// A window and the batch norm after it.
struct Unit {
  Window window;
  bool round_up = false;     // a window may hang over the far edge
  std::vector<int> weights;  // depthwise first; a factorized window has one per tap
  std::optional<BatchNorm> norm;
  int bias = kNone;  // of the last convolution
};

struct Branch {
  int source;
  int scale = kNone;    // one value, or one per image
  int zero_stride = 0;  // if set, the branch is zero, shaped like its source at this stride
  std::vector<Unit> units;
};

// The first `inputs` tensors are the first states, and each node adds one.
struct Graph {
  int inputs;
  std::vector<std::vector<Branch>> nodes;
  std::vector<int> outputs;
};

// What stands in for the map of an expansion. That map is W times the shifted input.
struct Unstored {
  std::vector<float> shift;     // the input's own, less a rough mean
  std::vector<double> centre;   // the mean that this leaves
  std::vector<double> scatter;  // W times the input's covariance
};

// An activation: `scale * map + shift` per channel.
struct Value {
  Map map;
  std::shared_ptr<Buffer> memory;
  std::vector<float> scale, shift, mean, inverse_deviation;
  int output_channel = kNone;                 // where it lies in the concatenated output
  int first_step = kNone, last_step = kNone;  // of those that read it
  bool needs_gradient = false;
  std::optional<Unstored> unstored;
  bool kept = false;  // the backward pass reads it

  Term term(const float* sample_scale = nullptr) const {
    return {map, scale.data(), shift.data(), sample_scale};
  }
};

struct Operand {
  int value;
  int scale = kNone;
};

// A unit applied to the first operand, which a second one gates, or else the sum of the operands.
struct Step {
  std::optional<Unit> unit;
  std::vector<Operand> operands;
  int result;
  bool expands = false;  // only the next step reads the result, and can compute it for itself
};

struct Plan {
  // Throws std::invalid_argument for whatever the kernels cannot run.
  Plan(const Graph& graph, const Tensors& tensors, const std::vector<bool>& wanted);

  bool wants(int tensor) const { return tensor != kNone && wanted[tensor]; }
  // Points the inputs at `tensors`, which must be shaped like those of the plan.
  void bind(const Tensors& tensors);

  int inputs;
  Tensors shapes;
  std::vector<bool> wanted;  // which tensors get a gradient
  std::vector<Value> values;
  std::vector<Step> steps;
  Map output;
  bool keeps_output = false;
  std::atomic<bool> spent = false;  // the backward pass frees the activations as it goes
};

inline ElementPass element_pass(const Plan& plan, const Step& step) {
  const Window& window = step.unit->window;
  return {plan.values[step.operands[0].value].term(), window.activation, window.kind == Kind::kMean,
          window.kind == Kind::kExcite ? plan.values[step.operands[1].value].map : Map{}};
}

// A dense result. Activations are channels-last and parameter gradients contiguous.
struct Result {
  std::shared_ptr<Buffer> memory;
  Map map;
};

Result allocate(Map shape);
Map map_of(const TensorView& tensor);

// With `track` false, running statistics stay as they are.
Result forward(Plan& plan, const Tensors& tensors, bool track, int threads);
// One result per tensor, without memory where no gradient is wanted or none arrives.
std::vector<Result> backward(Plan& plan, const Tensors& tensors, const TensorView& upstream,
                             int threads);

}  // namespace ogl::layers
