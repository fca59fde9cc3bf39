// Runs a plan's steps in order.
#include <cmath>

#include "layers/graph.h"
#include "layers/weights.h"

namespace ogl::layers {
namespace {

Statistics stored_statistics(const BatchNorm& norm, int channels) {
  const float *mean = norm.running_mean->as<float>(),
              *variance = norm.running_variance->as<float>();
  return {{mean, mean + channels}, {variance, variance + channels}};
}

void track_statistics(const BatchNorm& norm, const Statistics& batch, double count) {
  const int64_t batches = ++*norm.batches_tracked->as<int64_t>();
  const double share = norm.momentum.value_or(1.0 / batches);
  float *mean = norm.running_mean->as<float>(), *variance = norm.running_variance->as<float>();
  for (size_t c = 0; c < batch.mean.size(); ++c) {
    mean[c] = (1 - share) * mean[c] + share * batch.mean[c];
    variance[c] = (1 - share) * variance[c] + share * batch.variance[c] * count / (count - 1);
  }
}

void normalise(Value& value, const BatchNorm& norm, const Statistics& statistics,
               const Tensors& tensors) {
  value.inverse_deviation.resize(value.map.channels);
  for (int c = 0; c < value.map.channels; ++c) {
    const double inverse = 1 / std::sqrt(statistics.variance[c] + norm.epsilon);
    const double weight = norm.weight == kNone ? 1 : tensors[norm.weight].as<float>()[c];
    const double bias = norm.bias == kNone ? 0 : tensors[norm.bias].as<float>()[c];
    value.mean[c] = statistics.mean[c];
    value.inverse_deviation[c] = inverse;
    value.scale[c] = weight * inverse;
    value.shift[c] = bias - value.scale[c] * statistics.mean[c];
  }
}

void run_unit(const Unit& unit, const Value& input, Value& output, const Tensors& tensors,
              bool track, int threads) {
  const Map& map = output.map;
  const UnitWeights weights(unit, tensors, input.map, map);
  weights.read();
  const bool measure = unit.norm && unit.norm->uses_batch();
  const std::vector<double> zeros(measure ? map.channels : 0);
  Statistics statistics{zeros, zeros};
  OGL_DISPATCH(window_forward)
  ({unit.window, input.term(), map, weights.depthwise(), weights.matrix()},
   measure ? &statistics : nullptr, threads);
  if (!unit.norm) return;

  const BatchNorm& norm = *unit.norm;
  if (!measure) statistics = stored_statistics(norm, map.channels);
  if (track && norm.training && norm.running_mean) {
    track_statistics(norm, statistics, map.batch * map.pixels());
  }
  normalise(output, norm, statistics, tensors);
}

void run_sum(const Plan& plan, const Step& step, const Tensors& tensors, int threads) {
  const Map& output = plan.values[step.result].map;
  std::vector<std::vector<float>> scales;
  std::vector<Term> terms;
  for (const Operand& operand : step.operands) {
    scales.push_back(sample_scales(tensors, operand.scale, output.batch));
    terms.push_back(plan.values[operand.value].term(data_or_null(scales.back())));
  }
  OGL_DISPATCH(sum_terms)(terms.data(), static_cast<int>(terms.size()), output, threads);
}

}  // namespace

Result forward(Plan& plan, const Tensors& tensors, bool track, int threads) {
  const Result output = allocate(plan.output);
  const auto release_if_done = [&](int value_index, int step_index) {
    Value& value = plan.values[value_index];
    if (!value.kept && value.last_step <= step_index) value.memory.reset();
  };
  for (int index = 0; index < static_cast<int>(plan.steps.size()); ++index) {
    const Step& step = plan.steps[index];
    Value& result = plan.values[step.result];
    const bool in_output = result.output_channel != kNone;
    const Result place = in_output ? output : allocate(result.map);
    result.memory = place.memory;
    result.map.data = place.map.data + (in_output ? result.output_channel : 0);
    result.map.pitch = place.map.pitch;
    if (step.unit) {
      run_unit(*step.unit, plan.values[step.operands[0].value], result, tensors, track, threads);
    } else {
      run_sum(plan, step, tensors, threads);
    }
    for (const Operand& operand : step.operands) release_if_done(operand.value, index);
    release_if_done(step.result, index);
  }
  return output;
}

}  // namespace ogl::layers
