// Runs a plan's steps in order.
#include <cmath>

#include "layers/expansion.h"
#include "layers/graph.h"
#include "layers/step_window.h"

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

// What a unit has found out about its output, which is its map plus `offset`.
struct Measured {
  Statistics statistics;
  std::vector<double> offset;

  explicit Measured(size_t channels) : offset(channels) { statistics = {offset, offset}; }
};

// Turns the unit's bias and norm into the output's scale and shift.
void settle(const Unit& unit, Value& output, Measured measured, const Tensors& tensors,
            bool track) {
  const Map& map = output.map;
  auto& [statistics, offset] = measured;
  for (int c = 0; unit.bias != kNone && c < map.channels; ++c) {
    offset[c] += tensors[unit.bias].as<float>()[c];
  }
  if (!unit.norm) {
    std::copy(offset.begin(), offset.end(), output.shift.begin());
    return;
  }
  const BatchNorm& norm = *unit.norm;
  if (!norm.uses_batch()) {
    statistics = stored_statistics(norm, map.channels);
    for (int c = 0; c < map.channels; ++c) statistics.mean[c] -= offset[c];
  }
  normalise(output, norm, statistics, tensors);
  if (track && norm.training && norm.running_mean) {
    for (int c = 0; c < map.channels; ++c) statistics.mean[c] += offset[c];
    track_statistics(norm, statistics, map.batch * map.pixels());
  }
}

// Returns false, having changed nothing, if the result has to be stored after all.
bool skip_expansion(Plan& plan, const Step& step, const Tensors& tensors, bool track, int threads) {
  const Value& narrow = plan.values[step.operands[0].value];
  Value& wide = plan.values[step.result];
  Measured measured(wide.map.channels);
  if (step.unit->norm->uses_batch()) {
    const UnitWeights weights(*step.unit, tensors, narrow.map, wide.map);
    wide.unstored =
        measure_expansion(narrow, weights.matrix(), measured.statistics, measured.offset, threads);
  } else {
    wide.unstored = Unstored{narrow.shift, {}, {}};
  }
  if (wide.unstored) settle(*step.unit, wide, std::move(measured), tensors, track);
  return wide.unstored.has_value();
}

void run_window(Plan& plan, const Step& step, const Tensors& tensors, bool track, int threads) {
  const Unit& unit = *step.unit;
  Value& output = plan.values[step.result];
  const StepWindow window(plan, step, tensors, threads);
  Measured measured(output.map.channels);
  const bool measure = unit.norm && unit.norm->uses_batch();
  OGL_DISPATCH(window_forward)
  (window.pass, measure ? &measured.statistics : nullptr, threads);
  settle(unit, output, std::move(measured), tensors, track);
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
    if (step.expands && skip_expansion(plan, step, tensors, track, threads)) continue;
    const bool in_output = result.output_channel != kNone;
    const Result place = in_output ? output : allocate(result.map);
    result.memory = place.memory;
    result.map.data = place.map.data + (in_output ? result.output_channel : 0);
    result.map.pitch = place.map.pitch;
    if (!step.unit) {
      run_sum(plan, step, tensors, threads);
    } else if (step.unit->window.is_elementwise()) {
      OGL_DISPATCH(element_forward)(element_pass(plan, step), result.map, threads);
    } else {
      run_window(plan, step, tensors, track, threads);
    }
    if (index > 0 && plan.steps[index - 1].expands) {
      release_if_done(plan.steps[index - 1].operands[0].value, index);
    }
    for (const Operand& operand : step.operands) release_if_done(operand.value, index);
    release_if_done(step.result, index);
  }
  return output;
}

}  // namespace ogl::layers
