// Runs a plan's steps in reverse. A gradient is shared until something must be added to it.
#include <algorithm>
#include <stdexcept>

#include "layers/graph.h"
#include "layers/weights.h"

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
      if (gradient) step->unit ? through_unit(*step, gradient) : through_sum(*step, gradient);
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

  // Finds the norm's own gradients, and the slope and offset of WindowGradients.
  void through_norm(const BatchNorm& norm, const Value& value, Gradient& gradient,
                    std::vector<float>& slope, std::vector<float>& offset) {
    float *weight = result(norm.weight), *bias = result(norm.bias);
    if (!norm.uses_batch() && !weight && !bias) return;
    const Map& map = value.map;
    if (gradient.sums.empty()) gradient.sums = sums_of(gradient, value);
    const std::vector<double>& sums = gradient.sums;
    const int stride = padded(map.channels);
    std::vector<double> sum(map.channels), product(map.channels);
    for (int64_t image = 0; image < map.batch; ++image) {
      const double scale = gradient.sample_scale.empty() ? 1 : gradient.sample_scale[image];
      for (int c = 0; c < map.channels; ++c) {
        sum[c] += scale * sums[image * 2 * stride + c];
        product[c] += scale * sums[(image * 2 + 1) * stride + c];
      }
    }
    const double count = map.batch * map.pixels();
    for (int c = 0; c < map.channels; ++c) {
      const double inverse = value.inverse_deviation[c];
      if (weight) weight[c] += product[c] * inverse;
      if (bias) bias[c] += sum[c];
      if (!norm.uses_batch()) continue;
      slope[c] = -value.scale[c] * inverse * inverse * product[c] / count;
      offset[c] = -value.scale[c] * sum[c] / count;
    }
  }

  void through_unit(const Step& step, Gradient& gradient) {
    const Unit& unit = *step.unit;
    const Value &input = plan_.values[step.operands[0].value], &output = plan_.values[step.result];
    std::vector<float> slope(padded(output.map.channels)), offset(slope);
    if (unit.norm) through_norm(*unit.norm, output, gradient, slope, offset);

    Gradient& base = gradients_[step.operands[0].value];
    if (!base.sample_scale.empty()) fold(base);
    Result target;
    if (input.needs_gradient) target = base.is_writable() ? base : allocate(input.map);

    const bool completes = input.needs_gradient && &plan_.steps[input.first_step] == &step;
    const bool normalised = !input.inverse_deviation.empty();
    std::vector<double> input_sums(completes && normalised ? sums_size(input.map) : 0);

    const UnitWeights weights(unit, tensors_, input.map, output.map);
    const UnitWeights weight_gradients(unit, tensors_, input.map, output.map);
    weights.read();
    const WindowPass pass{unit.window, input.term(), output.map, weights.depthwise(),
                          weights.matrix()};
    const WindowGradients gradients{gradient.map,
                                    data_or_null(gradient.sample_scale),
                                    output.scale.data(),
                                    slope.data(),
                                    output.mean.data(),
                                    offset.data(),
                                    target.map,
                                    base.map,
                                    weight_gradients.depthwise(),
                                    weight_gradients.matrix(),
                                    input_sums.empty() ? nullptr : input_sums.data(),
                                    input.mean.data()};
    OGL_DISPATCH(window_backward)(pass, gradients, threads_);
    base = {target, {}, std::move(input_sums)};
    for (int weight : unit.weights) result(weight);
    weight_gradients.add_to(result_data_);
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
