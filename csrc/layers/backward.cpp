// Runs a plan's steps in reverse. A gradient is shared until something must be added to it.
#include <algorithm>
#include <stdexcept>

#include "layers/graph.h"
#include "layers/step_window.h"

namespace ogl::layers {
namespace {

// `map`, times a scale per image if there is one. Without `memory`, it is the caller's.
struct Gradient : Result {
  std::vector<float> sample_scale;
  // What `sums_of` would give, if the last kernel to write `map` found it.
  std::vector<double> sums = {};

  explicit operator bool() const { return map.data != nullptr; }
  bool is_writable() const { return memory.use_count() == 1; }
};

int64_t sums_size(const Map& map) { return map.batch * 2 * padded(map.channels); }

class Backward {
 public:
  Backward(Plan& plan, const Tensors& tensors, int threads)
      : plan_(plan),
        tensors_(tensors),
        threads_(threads),
        gradients_(plan.values.size()),
        results_(tensors.size()),
        result_data_(tensors.size()) {}

  std::vector<Result> run(const Map& upstream) {
    for (size_t index = 0; index < plan_.values.size(); ++index) {
      const Value& value = plan_.values[index];
      if (value.output_channel == kNone || !value.needs_gradient) continue;
      Map& slice = gradients_[index].map = upstream;
      slice.data += value.output_channel;
      slice.channels = value.map.channels;
    }
    for (auto step = plan_.steps.rbegin(); step != plan_.steps.rend(); ++step) {
      Gradient gradient = std::move(gradients_[step->result]);
      if (gradient) through(*step, gradient);
      plan_.values[step->result].memory.reset();
    }
    for (int input = 0; input < plan_.inputs; ++input) {
      Gradient& gradient = gradients_[input];
      if (gradient && (!gradient.is_writable() || !gradient.sample_scale.empty())) fold(gradient);
      results_[input] = std::move(gradient);
    }
    return results_;
  }

 private:
  // The tensor's gradient, zero at first; null if none is wanted.
  float* result(int tensor) {
    if (!plan_.wants(tensor)) return nullptr;
    if (!result_data_[tensor]) {
      const int64_t size = tensors_[tensor].numel();
      results_[tensor].memory = std::make_shared<Buffer>(size);
      std::fill_n(result_data_[tensor] = results_[tensor].memory->data(), size, 0.f);
    }
    return result_data_[tensor];
  }

  // Memory for a unit's gradient to be written to, if nothing has to be added or reordered.
  float* untouched_result(const Unit& unit) {
    if (!UnitWeights::keeps_order(unit)) return nullptr;
    const int tensor = unit.weights[0];
    if (!plan_.wants(tensor) || result_data_[tensor]) return nullptr;
    results_[tensor].memory = std::make_shared<Buffer>(tensors_[tensor].numel());
    return result_data_[tensor] = results_[tensor].memory->data();
  }

  // Applies the scale and adds `addend`, in memory that `gradient` alone holds.
  void fold(Gradient& gradient, const Gradient* addend = nullptr) const {
    const int length = padded(gradient.map.channels);
    const std::vector<float> ones(length, 1.f), zeros(length, 0.f);
    const auto term = [&](const Gradient& of) {
      return Term{of.map, ones.data(), zeros.data(), data_or_null(of.sample_scale)};
    };
    const Term terms[] = {term(gradient), term(addend ? *addend : gradient)};
    const Result sum = gradient.is_writable() ? gradient : allocate(gradient.map);
    OGL_DISPATCH(sum_terms)(terms, addend ? 2 : 1, sum.map, threads_);
    gradient = {sum, {}};
  }

  // [image][2][padded channel], as gradient_sums defines them.
  std::vector<double> sums_of(const Gradient& gradient, const Value& value) const {
    std::vector<double> sums(sums_size(value.map));
    OGL_DISPATCH(gradient_sums)(gradient.map, value.map, value.mean.data(), sums.data(), threads_);
    return sums;
  }

  void add_scale_gradient(const Operand& operand, const Gradient& gradient) {
    const Value& value = plan_.values[operand.value];
    const std::vector<double> sums = sums_of(gradient, value);
    const int stride = padded(value.map.channels);
    const bool shared = tensors_[operand.scale].numel() == 1;
    std::vector<double> totals(shared ? 1 : value.map.batch);
    for (int64_t image = 0; image < value.map.batch; ++image) {
      const double* own = &sums[image * 2 * stride];
      for (int c = 0; c < value.map.channels; ++c) {
        const double scale = value.scale[c];
        totals[shared ? 0 : image] +=
            scale * own[stride + c] + (scale * value.mean[c] + value.shift[c]) * own[c];
      }
    }
    float* to = result(operand.scale);
    for (double total : totals) *to++ += total;
  }

  void through(const Step& step, Gradient& gradient) {
    if (!step.unit) return through_sum(step, gradient);
    step.unit->window.is_elementwise() ? through_elements(step, gradient)
                                       : through_window(step, gradient);
  }

  void through_sum(const Step& step, Gradient& gradient) {
    if (!gradient.sample_scale.empty()) fold(gradient);
    for (const Operand& operand : step.operands) {
      if (plan_.wants(operand.scale)) add_scale_gradient(operand, gradient);
      if (!plan_.values[operand.value].needs_gradient) continue;
      const Gradient share{gradient, sample_scales(tensors_, operand.scale, gradient.map.batch)};
      Gradient& target = gradients_[operand.value];
      if (target) {
        fold(target, &share);
      } else {
        target = share;
      }
    }
  }

  // Finds the gradients of the unit's bias and norm, and what the norm adds to that of the map.
  NormTerms through_norm(const Unit& unit, const Value& value, Gradient& gradient) {
    const Map& map = value.map;
    const int stride = padded(map.channels);
    NormTerms terms{std::vector<float>(stride), std::vector<float>(stride)};
    const BatchNorm norm = unit.norm.value_or(BatchNorm{});
    const bool of_batch = unit.norm && norm.uses_batch();
    float *weight = result(norm.weight), *shift = result(norm.bias), *bias = result(unit.bias);
    if (!of_batch && !weight && !shift && !bias) return terms;
    if (gradient.sums.empty()) gradient.sums = sums_of(gradient, value);
    const std::vector<double>& sums = gradient.sums;
    std::vector<double> sum(map.channels), product(map.channels);
    for (size_t image = 0; image < sums.size() / (2 * stride); ++image) {
      const double scale = gradient.sample_scale.empty() ? 1 : gradient.sample_scale[image];
      for (int c = 0; c < map.channels; ++c) {
        sum[c] += scale * sums[image * 2 * stride + c];
        product[c] += scale * sums[(image * 2 + 1) * stride + c];
      }
    }
    const double count = map.batch * map.pixels();
    for (int c = 0; c < map.channels; ++c) {
      const double inverse = unit.norm ? value.inverse_deviation[c] : 1;
      if (weight) weight[c] += product[c] * inverse;
      if (shift) shift[c] += sum[c];
      if (of_batch) {
        terms.slope[c] = -value.scale[c] * inverse * inverse * product[c] / count;
        terms.offset[c] = -value.scale[c] * sum[c] / count;
      } else if (bias) {
        bias[c] += value.scale[c] * sum[c];
      }
    }
    return terms;
  }

  // The gradient that a step's input has so far, with no scale left to apply.
  Gradient& base_of(const Step& step) {
    Gradient& base = gradients_[step.operands[0].value];
    if (!base.sample_scale.empty()) fold(base);
    return base;
  }

  // Where the sum of that and the step's own part goes. It has no memory if none is needed.
  Gradient target_of(const Step& step) {
    const Value& input = plan_.values[step.operands[0].value];
    Gradient& base = base_of(step);
    if (!input.needs_gradient) return {};
    return {base.is_writable() ? Result(base) : allocate(input.map), {}};
  }

  // Room for the sums, if this step completes a gradient that a norm will take.
  std::vector<double> sums_for(const Step& step, const Map& map) const {
    const Value& input = plan_.values[step.operands[0].value];
    const bool completes = input.needs_gradient && &plan_.steps[input.first_step] == &step;
    return std::vector<double>(completes && !input.inverse_deviation.empty() ? sums_size(map) : 0);
  }

  void through_elements(const Step& step, Gradient& gradient) {
    if (!gradient.sample_scale.empty()) fold(gradient);
    const ElementPass pass = element_pass(plan_, step);
    const Value& input = plan_.values[step.operands[0].value];
    Gradient& base = base_of(step);
    const bool in_place = !base.is_writable() && !pass.averages && gradient.is_writable();
    const Result place = in_place             ? Result(gradient)
                         : base.is_writable() ? Result(base)
                                              : allocate(input.map);
    Gradient target{place, {}, sums_for(step, input.map)};
    Result gate;
    if (pass.gate.data && plan_.values[step.operands[1].value].needs_gradient) {
      gate = allocate(pass.gate);
      gradients_[step.operands[1].value] = {gate, {}};
    }
    OGL_DISPATCH(element_backward)
    (pass,
     {gradient.map, target.map, base.map, gate.map, data_or_null(target.sums), input.mean.data()},
     threads_);
    if (input.needs_gradient) base = std::move(target);
  }

  void through_window(const Step& step, Gradient& gradient) {
    const Unit& unit = *step.unit;
    const StepWindow window(plan_, step, tensors_, threads_);
    const Value &input = window.input, &output = window.output;
    if (window.joined.joins() && !gradient.sample_scale.empty()) fold(gradient);
    const NormTerms terms = through_norm(unit, output, gradient);

    const Step& first = window.expanding ? *window.expanding : step;
    Gradient target = target_of(first);
    std::vector<double> sums = sums_for(step, window.pass.input.map);
    float* place = untouched_result(unit);
    const UnitWeights weight_gradients(unit, tensors_, input.map, output.map, place);
    WindowGradients gradients{window.joined(gradient.map),  data_or_null(gradient.sample_scale),
                              output.scale.data(),          terms.slope.data(),
                              output.mean.data(),           terms.offset.data(),
                              window.joined(target.map),    window.joined(base_of(first).map),
                              weight_gradients.depthwise(), weight_gradients.matrix(),
                              data_or_null(sums),           input.mean.data()};
    if (window.expanding) {
      through_both(window, gradients, sums);
    } else {
      OGL_DISPATCH(window_backward)(window.pass, gradients, threads_);
      target.sums = std::move(sums);
    }
    base_of(first) = std::move(target);
    if (place) return;
    for (int weight : unit.weights) result(weight);
    weight_gradients.add_to(result_data_);
  }

  // A depthwise window and the expansion before it. `sums` are those that `gradients` points to.
  void through_both(const StepWindow& window, WindowGradients gradients,
                    std::vector<double>& sums) {
    const Unit& unit = *window.expanding->unit;
    const Expansion& expansion = window.pass.expansion;
    const Value& wide = window.input;
    const int inputs = expansion.input.map.channels;
    std::vector<float> back_matrix(inputs * wide.map.channels);
    for (size_t at = 0; at < back_matrix.size(); ++at) {
      back_matrix[at] = wide.scale[at / inputs] * expansion.matrix[at];
    }
    std::vector<double> products(back_matrix.size());
    gradients.back_matrix = back_matrix.data();
    gradients.products = products.data();
    OGL_DISPATCH(window_backward)(window.pass, gradients, threads_);
    if (!wide.needs_gradient) return;

    Gradient summed{{}, {}, std::move(sums)};
    const NormTerms terms = through_norm(unit, wide, summed);
    if (float* to = result(unit.weights[0])) add_expansion_gradient(wide, products, terms, to);
    if (unit.norm->uses_batch() && gradients.input.data) {
      add_through_statistics(expansion, wide, terms, gradients.input, threads_);
    }
  }

  Plan& plan_;
  const Tensors& tensors_;
  const int threads_;
  std::vector<Gradient> gradients_;
  std::vector<Result> results_;
  std::vector<float*> result_data_;
};

}  // namespace

std::vector<Result> backward(Plan& plan, const Tensors& tensors, const TensorView& upstream,
                             int threads) {
  const Map map = map_of(upstream), &expected = plan.output;
  if (map.batch != expected.batch || map.height != expected.height || map.width != expected.width ||
      map.channels != expected.channels) {
    throw std::invalid_argument("the gradient must have the output's shape");
  }
  if (plan.spent.exchange(true)) throw std::invalid_argument("a plan runs backward only once");
  plan.bind(tensors);
  return Backward(plan, tensors, threads).run(map);
}

}  // namespace ogl::layers
