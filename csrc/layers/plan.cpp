// Works out every shape, and checks all that the kernels rely on, before any of them runs.
#include <algorithm>
#include <stdexcept>
#include <string>

#include "layers/expansion.h"
#include "layers/graph.h"

namespace ogl::layers {
namespace {

// These keep offsets within a ring of rows inside 32 bits.
constexpr int64_t kLongestSide = 1 << 14, kMostChannels = 1 << 14, kLongestRow = 1 << 22;

void require(bool condition, const char* what) {
  if (!condition) throw std::invalid_argument(std::string("native layers need ") + what);
}

void require_floats(const TensorView& tensor) {
  require(tensor.dtype == DType::kFloat32 && tensor.device == kCpu, "float32 CPU tensors");
}

bool has_shape(const TensorView& tensor, std::initializer_list<int64_t> shape) {
  return tensor.dims == static_cast<int>(shape.size()) &&
         std::equal(shape.begin(), shape.end(), tensor.shape.begin());
}

bool same_area(const Map& a, const Map& b) {
  return a.batch == b.batch && a.height == b.height && a.width == b.width;
}

void check_window(const Unit& unit) {
  const Window& w = unit.window;
  require(w.kernel >= 1 && w.kernel <= 7 && w.stride >= 1 && w.stride <= 2 && w.dilation >= 1 &&
              w.dilation <= 2 && w.padding >= 0 && w.padding <= w.span() / 2,
          "a kernel up to 7, a stride and dilation up to 2, and at most half a window of padding");
  require(w.kind >= Kind::kDense && w.kind <= Kind::kExcite && w.activation >= Activation::kNone &&
              w.activation <= Activation::kHardSigmoid,
          "a known window and activation");
  if (w.has_depthwise()) {
    require(w.kernel % 2 == 1 && w.kernel > 1, "a depthwise kernel of 3, 5 or 7");
  } else if (w.is_elementwise()) {
    require(w.kernel == 1 && w.stride == 1 && !unit.norm,
            "element-wise units with no window or norm");
  } else if (w.kind != Kind::kDense) {
    require((w.kernel == 2 || w.kernel == 3) && w.dilation == 1, "a pooling window of 2 or 3");
  }
  require(w.kind != Kind::kFactorized || w.kernel == 2, "a factorized window of 2");
  require(
      !unit.round_up || (w.padding == 0 && w.stride <= w.kernel) || 2 * w.padding + 2 < w.span(),
      "less padding to round up");
  const size_t weights = w.kind == Kind::kFactorized ? 2 : w.has_depthwise() + w.has_matrix();
  require(unit.weights.size() == weights, "one weight per convolution");
}

class Planner {
 public:
  Planner(Plan& plan, const Tensors& tensors) : plan_(plan), tensors_(tensors) {}

  int add_value(const Map& shape, bool needs_gradient) {
    require(shape.channels <= kMostChannels &&
                int64_t{shape.width + 16} * padded(shape.channels) <= kLongestRow,
            "smaller maps");
    Value& value = plan_.values.emplace_back();
    value.map = shape;
    value.needs_gradient = needs_gradient;
    value.scale.assign(padded(shape.channels), 0.f);
    value.shift = value.mean = value.scale;
    std::fill_n(value.scale.begin(), shape.channels, 1.f);
    return static_cast<int>(plan_.values.size()) - 1;
  }

  int add_unit(const Unit& unit, const std::vector<Operand>& operands) {
    check_window(unit);
    const int source = operands[0].value;
    Map shape = plan_.values[source].map;
    shape.channels = output_channels(unit, shape.channels);
    const Window& window = unit.window;
    for (int* side : {&shape.height, &shape.width}) {
      const int room =
          *side + 2 * window.padding - window.span() + (unit.round_up ? window.stride - 1 : 0);
      require(room >= 0, "a map at least as large as the window");
      *side = room / window.stride + 1;
    }
    require(unit.bias == kNone || !unit.weights.empty(), "a convolution for each bias");
    if (window.kind == Kind::kMean) shape.height = shape.width = 1;
    bool needs_gradient = false;
    for (const Operand& operand : operands)
      needs_gradient |= plan_.values[operand.value].needs_gradient;
    if (unit.bias != kNone) {
      check_vector(tensor(unit.bias), shape);
      needs_gradient |= plan_.wants(unit.bias);
    }
    for (int weight : unit.weights) needs_gradient |= plan_.wants(weight);
    if (unit.norm) {
      check_norm(*unit.norm, shape);
      needs_gradient |= plan_.wants(unit.norm->weight) || plan_.wants(unit.norm->bias);
    }
    const int result = add_step({unit, operands, add_value(shape, needs_gradient)});
    for (const Operand& operand : operands) plan_.values[operand.value].kept |= needs_gradient;
    plan_.values[result].kept = needs_gradient && !window.is_elementwise();
    return result;
  }

  int add_units(const std::vector<Unit>& units, int value) {
    int squeezed = kNone;
    const Unit* previous = nullptr;
    for (const Unit& unit : units) {
      std::vector<Operand> operands{{value}};
      if (unit.window.kind == Kind::kMean) squeezed = value;
      if (unit.window.kind == Kind::kExcite) {
        const Map gate = plan_.values[value].map;
        require(squeezed != kNone && previous->window.kind == Kind::kActivation &&
                    gate.pixels() == 1 && gate.channels == plan_.values[squeezed].map.channels,
                "a gate that comes from a mean, with one activated value per channel");
        operands = {{squeezed}, {value}};
      }
      value = add_unit(unit, operands);
      if (previous && unit.window.has_depthwise()) consider_expansion();
      previous = &unit;
    }
    return value;
  }

  // A node is just its only branch's value, unless that has yet to be normalised and written out.
  int add_node(const std::vector<Branch>& branches, const std::vector<int>& states, bool written) {
    require(!branches.empty(), "a branch in each node");
    std::vector<Operand> operands;
    std::optional<Map> shape;
    bool needs_gradient = false;
    for (const Branch& branch : branches) {
      require(branch.source >= 0 && branch.source < static_cast<int>(states.size()),
              "branches that read earlier states");
      const int value = add_units(branch.units, states[branch.source]);
      Map term = plan_.values[value].map;
      if (branch.zero_stride > 0) {
        term.height = (term.height - 1) / branch.zero_stride + 1;
        term.width = (term.width - 1) / branch.zero_stride + 1;
      } else {
        if (branch.scale != kNone) check_scale(tensor(branch.scale), term.batch);
        operands.push_back({value, branch.scale});
        needs_gradient |= plan_.values[value].needs_gradient || plan_.wants(branch.scale);
        plan_.values[value].kept |= plan_.wants(branch.scale);
      }
      require(!shape || (same_area(*shape, term) && shape->channels == term.channels),
              "branches of one shape");
      shape = term;
    }
    if (operands.size() == 1 && operands[0].scale == kNone) {
      const std::vector<Unit>& units = branches[0].units;
      const bool is_final =
          branches.size() == 1 && !units.empty() && units.back().window.is_elementwise();
      if (!written || is_final) return operands[0].value;
    }
    return add_step({std::nullopt, operands, add_value(*shape, needs_gradient)});
  }

 private:
  const TensorView& tensor(int index) const {
    require(index >= plan_.inputs && index < static_cast<int>(tensors_.size()), "a valid index");
    return tensors_[index];
  }

  // For the step before the last, which is a depthwise one in the same branch.
  void consider_expansion() {
    Step& step = plan_.steps.end()[-2];
    const Unit& unit = *step.unit;
    Value& narrow = plan_.values[step.operands[0].value];
    step.expands = unit.window.is_pointwise() && unit.window.activation == Activation::kNone &&
                   unit.norm && is_worth_recomputing(narrow.map, plan_.values[step.result].map);
    if (!step.expands) return;
    narrow.last_step = static_cast<int>(plan_.steps.size()) - 1;
    narrow.kept |= plan_.values[plan_.steps.back().result].needs_gradient;
  }

  int add_step(Step step) {
    for (const Operand& operand : step.operands) {
      Value& value = plan_.values[operand.value];
      value.last_step = static_cast<int>(plan_.steps.size());
      if (value.first_step == kNone) value.first_step = value.last_step;
    }
    return plan_.steps.emplace_back(std::move(step)).result;
  }

  int output_channels(const Unit& unit, int inputs) const {
    const Window& window = unit.window;
    size_t index = 0;
    if (window.has_depthwise()) {
      require(has_shape(tensor(unit.weights[index++]), {inputs, 1, window.kernel, window.kernel}),
              "one depthwise filter per channel");
    }
    if (!window.has_matrix()) return inputs;
    const int side = window.kind == Kind::kDense ? window.kernel : 1;
    int outputs = 0;
    for (; index < unit.weights.size(); ++index) {
      const TensorView& weight = tensor(unit.weights[index]);
      const int64_t filters = weight.shape[0];
      require(has_shape(weight, {filters, inputs, side, side}) && filters > 0 &&
                  filters <= kMostChannels,
              "a weight that fits its input's channels");
      outputs += static_cast<int>(filters);
    }
    return outputs;
  }

  static void check_vector(const TensorView& vector, const Map& shape) {
    require_floats(vector);
    require(has_shape(vector, {shape.channels}) && vector.is_contiguous(),
            "one value per channel in a bias or a batch norm");
  }

  void check_norm(const BatchNorm& norm, const Map& shape) const {
    const auto check = [&](const TensorView& vector) { check_vector(vector, shape); };
    for (int index : {norm.weight, norm.bias}) {
      if (index != kNone) check(tensor(index));
    }
    require(
        !norm.running_mean == !norm.running_variance && !norm.running_mean == !norm.batches_tracked,
        "all of batch norm's statistics or none");
    if (norm.running_mean) {
      check(*norm.running_mean);
      check(*norm.running_variance);
      const TensorView& count = *norm.batches_tracked;
      require(count.dtype == DType::kInt64 && count.device == kCpu && count.numel() == 1,
              "an int64 count of batches");
    }
    require(!norm.uses_batch() || shape.batch * shape.pixels() > 1,
            "more than one value per channel to train batch norm");
  }

  static void check_scale(const TensorView& scale, int64_t batch) {
    require((scale.numel() == 1 && scale.dims <= 4) || has_shape(scale, {batch, 1, 1, 1}),
            "one scale, or one per image");
  }

  Plan& plan_;
  const Tensors& tensors_;
};

}  // namespace

Map map_of(const TensorView& tensor) {
  require_floats(tensor);
  require(tensor.is_channels_last() && tensor.numel() > 0, "channels-last images");
  const auto& shape = tensor.shape;
  require(shape[1] <= kMostChannels && std::max(shape[2], shape[3]) <= kLongestSide,
          "smaller maps");
  const int channels = static_cast<int>(shape[1]);
  return {tensor.as<float>(),         shape[0], static_cast<int>(shape[2]),
          static_cast<int>(shape[3]), channels, channels};
}

Result allocate(Map shape) {
  auto memory = std::make_shared<Buffer>(shape.batch * shape.pixels() * shape.channels);
  shape.data = memory->data();
  shape.pitch = shape.channels;
  return {std::move(memory), shape};
}

Plan::Plan(const Graph& graph, const Tensors& tensors, const std::vector<bool>& wanted)
    : inputs(graph.inputs), shapes(tensors), wanted(wanted) {
  require(inputs > 0 && inputs <= static_cast<int>(tensors.size()) &&
              wanted.size() == tensors.size() && !graph.outputs.empty(),
          "an input, an output and one flag per tensor");
  for (const TensorView& tensor : tensors) require_floats(tensor);

  Planner planner(*this, tensors);
  std::vector<int> states;
  for (int input = 0; input < inputs; ++input) {
    states.push_back(planner.add_value(map_of(tensors[input]), wanted[input]));
  }
  for (const auto& branches : graph.nodes) {
    const bool written = std::count(graph.outputs.begin(), graph.outputs.end(), states.size()) > 0;
    states.push_back(planner.add_node(branches, states, written));
  }
  for (int state : graph.outputs) {
    require(state >= 0 && state < static_cast<int>(states.size()), "outputs that are states");
    int index = states[state];
    if (state < inputs || values[index].output_channel != kNone) {
      index = planner.add_node({Branch{state, kNone, 0, {}}}, states, true);
    }
    Value& value = values[index];
    const int first = output.channels;
    require(first == 0 || same_area(output, value.map), "outputs of one size");
    require(first + value.map.channels <= kMostChannels, "smaller maps");
    value.output_channel = first;
    keeps_output |= value.kept;
    output = value.map;
    output.channels += first;
  }
}

void Plan::bind(const Tensors& tensors) {
  require(tensors.size() == shapes.size(), "the tensors of the forward pass");
  for (size_t index = 0; index < tensors.size(); ++index) {
    const TensorView &now = tensors[index], &before = shapes[index];
    require_floats(now);
    require(now.dims == before.dims && now.shape == before.shape, "the shapes of the forward pass");
  }
  for (int input = 0; input < inputs; ++input) values[input].map = map_of(tensors[input]);
}

}  // namespace ogl::layers
