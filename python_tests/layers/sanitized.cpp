// Runs seeded random cells forward and backward, in every instruction set. It stands alone because
// the sanitizers cannot follow torch. tools/sanitize.py builds and runs it.
//
// Every tensor has an allocation of exactly its size. Fresh memory is filled with NaN, so a result
// that is not finite shows a read of memory that was never written.
#include <cmath>
#include <cstdio>
#include <list>
#include <random>

#include "layers/graph.h"

namespace {

using namespace ogl;
using namespace ogl::layers;

constexpr int kCells = 1000;

bool is_finite(const Result& result, int64_t count) {
  for (int64_t index = 0; result.memory && index < count; ++index) {
    if (!std::isfinite(result.memory->data()[index])) return false;
  }
  return true;
}

class RandomCell {
 public:
  explicit RandomCell(int seed) : random_(seed), batch_(between(2, 3)) {
    // A wide map takes several float32 sums a row; a small one is mostly padding.
    const bool wide = one_in(12);
    const int channels = between(1, wide ? 9 : 35), longest = one_in(3) ? 4 : 18;
    const int height = between(1, wide ? 3 : longest);
    const int width = wide ? between(120, 270) : between(1, longest);
    graph_.inputs = between(1, 2);
    for (int input = 0; input < graph_.inputs; ++input) {
      add(images(channels, height, width));
    }
    if (one_in(4)) {
      add_inverted_residual(channels);
      return;
    }
    one_in(3) ? add_summed_nodes(channels) : add_chain(channels, std::min(height, width));
  }

  bool gives_finite_results() {
    std::vector<bool> wanted;
    while (wanted.size() < tensors_.size()) wanted.push_back(!one_in(5));
    const int threads = between(1, 3);
    Plan plan(graph_, tensors_, wanted);
    const Result output = forward(plan, tensors_, true, threads);
    const TensorView upstream = images(output.map.channels, output.map.height, output.map.width);
    bool finite = is_finite(output, upstream.numel());
    const std::vector<Result> gradients = backward(plan, tensors_, upstream, threads);
    for (size_t index = 0; index < gradients.size(); ++index) {
      finite &= is_finite(gradients[index], tensors_[index].numel());
    }
    return finite;
  }

 private:
  int between(int low, int high) { return low + random_() % (high - low + 1); }
  bool one_in(int count) { return random_() % count == 0; }

  TensorView floats(std::initializer_list<int64_t> shape, float least = -1) {
    TensorView view{nullptr, DType::kFloat32, kCpu, static_cast<int>(shape.size())};
    std::copy(shape.begin(), shape.end(), view.shape.begin());
    for (int64_t d = view.dims - 1, stride = 1; d >= 0; stride *= view.shape[d--]) {
      view.strides[d] = stride;
    }
    std::vector<float>& values = memory_.emplace_back(view.numel());
    for (float& value : values) value = least + between(0, 2000) / 1000.f;
    view.data = values.data();
    return view;
  }

  TensorView images(int64_t channels, int64_t height, int64_t width) {
    TensorView view = floats({batch_, channels, height, width});
    view.strides = {channels * height * width, 1, channels * width, channels};
    return view;
  }

  int add(const TensorView& tensor) {
    tensors_.push_back(tensor);
    return static_cast<int>(tensors_.size()) - 1;
  }

  BatchNorm norm(int channels) {
    BatchNorm result;
    if (one_in(2)) result.weight = add(floats({channels})), result.bias = add(floats({channels}));
    if (one_in(2)) {
      result.running_mean = floats({channels});
      result.running_variance = floats({channels}, 0.5f);
      result.batches_tracked = TensorView{&batches_tracked_, DType::kInt64};
    }
    result.training = !one_in(4);
    result.epsilon = 1e-3;
    return result;
  }

  Activation activation() { return static_cast<Activation>(between(0, 6)); }

  Window window(bool keeps_shape) {
    Window result{static_cast<Kind>(between(0, 5)), activation(), 3, 1, 1, 0};
    if (result.kind == Kind::kFactorized) {
      return keeps_shape ? window(true) : Window{result.kind, Activation::kRelu, 2, 2, 1, 0};
    }
    if (result.has_depthwise()) result.kernel = 2 * between(1, 3) + 1;
    if (result.is_dense()) result.kernel = keeps_shape ? 2 * between(0, 1) + 1 : between(1, 7);
    if (result.has_depthwise() || result.is_dense()) {
      result.dilation = between(1, 2);
    } else if (!keeps_shape) {
      result.kernel = between(2, 3);
    }
    result.stride = keeps_shape ? 1 : between(1, 2);
    result.padding = keeps_shape || one_in(2) ? result.span() / 2 : between(0, result.span() / 2);
    return result;
  }

  // Gives the unit its weights and perhaps a norm, and returns its output channels.
  int complete(Unit& unit, int inputs, int outputs) {
    const Window& w = unit.window;
    if (w.has_depthwise()) unit.weights.push_back(add(floats({inputs, 1, w.kernel, w.kernel})));
    if (w.kind == Kind::kFactorized) {
      const int more = between(1, 9);
      unit.weights = {add(floats({outputs, inputs, 1, 1})), add(floats({more, inputs, 1, 1}))};
      outputs += more;
    } else if (w.has_matrix()) {
      const int side = w.is_dense() ? w.kernel : 1;
      unit.weights.push_back(add(floats({outputs, inputs, side, side})));
    } else {
      outputs = inputs;
    }
    if (!unit.weights.empty() && one_in(3)) unit.bias = add(floats({outputs}));
    if (!one_in(4)) unit.norm = norm(outputs);
    return outputs;
  }

  // Units of any geometry, one after the other. `side` is the map's shorter one.
  void add_chain(int channels, int side) {
    Branch branch{0, kNone, 0, {}};
    for (const size_t length = between(1, 2); branch.units.size() < length;) {
      Unit unit{window(false), false, {}, {}};
      const Window& w = unit.window;
      const bool is_pool = !w.has_depthwise() && !w.has_matrix();
      unit.round_up = w.kind == Kind::kFactorized || (is_pool && w.padding == 0 && one_in(2));
      const int room = side + 2 * w.padding - w.span() + (unit.round_up ? w.stride - 1 : 0);
      if (room < 0) continue;
      side = room / w.stride + 1;
      channels = complete(unit, channels, between(1, 35));
      branch.units.push_back(unit);
    }
    graph_.nodes = {{branch}};
    graph_.outputs = {graph_.inputs};
  }

  // With or without squeeze-and-excite, and with or without a last activation or mean.
  void add_inverted_residual(int channels) {
    Branch branch{0, kNone, 0, {}};
    const auto append = [&](Kind kind, Activation before, int outputs = 0) {
      Unit& unit = branch.units.emplace_back(Unit{{kind, before, 1, 1, 1, 0}, false, {}, {}});
      if (kind == Kind::kDepthwise) {
        const int kernel = 2 * between(1, 3) + 1;
        unit.window = {kind, before, kernel, between(1, 2), 1, kernel / 2};
      }
      if (!unit.window.is_elementwise()) channels = complete(unit, channels, outputs);
    };
    const int wide = 2 * channels + between(0, 9);
    append(Kind::kDense, Activation::kNone, wide);
    append(Kind::kDepthwise, activation());
    const Activation inner = activation();
    const bool excites = one_in(2);
    if (excites) {
      append(Kind::kMean, inner);
      append(Kind::kDense, Activation::kNone, between(1, 20));
      append(Kind::kDense, activation(), wide);
      append(Kind::kActivation, Activation::kSigmoid);
      append(Kind::kExcite, inner);
    }
    append(Kind::kDense, excites ? Activation::kNone : inner, between(1, 35));
    if (one_in(2)) append(one_in(2) ? Kind::kActivation : Kind::kMean, activation());
    graph_.nodes = {{branch}};
    graph_.outputs = {graph_.inputs};
  }

  // Scaled, absent and identity branches, with outputs that are slices of one concatenation.
  void add_summed_nodes(int channels) {
    const int states = graph_.inputs + between(1, 3);
    for (int state = graph_.inputs; state < states; ++state) {
      auto& node = graph_.nodes.emplace_back(between(1, 3));
      for (Branch& branch : node) {
        branch.source = between(0, state - 1);
        branch.zero_stride = one_in(6);
        if (branch.zero_stride) continue;
        if (one_in(2)) branch.scale = add(one_in(2) ? floats({1}) : floats({batch_, 1, 1, 1}));
        branch.units.resize(between(0, 2));
        for (Unit& unit : branch.units) {
          unit.window = window(true);
          complete(unit, channels, channels);
        }
      }
    }
    graph_.outputs = {states - 1};
    while (one_in(2)) graph_.outputs.push_back(between(0, states - 1));
  }

  std::mt19937 random_;
  int64_t batch_, batches_tracked_ = 0;
  Graph graph_;
  Tensors tensors_;
  std::list<std::vector<float>> memory_;
};

}  // namespace

int main() {
  for (const std::string& isa : cpu::supported_isas()) {
    cpu::set_isa(isa);
    for (int seed = 0; seed < kCells; ++seed) {
      if (RandomCell(seed).gives_finite_results()) continue;
      std::printf("%s: cell %d gives values that are NOT FINITE\n", isa.c_str(), seed);
      return 1;
    }
    std::printf("%s: %d cells ran forward and backward\n", isa.c_str(), kCells);
  }
  return 0;
}
