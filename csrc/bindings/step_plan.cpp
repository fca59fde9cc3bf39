// `StepPlan`, which runs the steps of every optimizer.
#include <algorithm>
#include <string>
#include <tuple>
#include <vector>

#include "bindings/parameter.h"
#include "bindings/runner.h"

namespace ogl {
namespace {

Rule rule_named(const std::string& name) {
  if (name != "sgd" && name != "adamw") throw py::value_error("there is no rule named " + name);
  return name == "sgd" ? Rule::kSgd : Rule::kAdamW;
}

// As in TwinStepPlan. It compares addresses alone, so the tensors need not be in the cache.
bool same_objects(const py::list& parts, const py::list& whole) {
  PyObject** next = PySequence_Fast_ITEMS(whole.ptr());
  size_t left = whole.size();
  for (py::handle given : parts) {
    const py::list part = py::reinterpret_borrow<py::object>(given);  // copies all but a list
    const size_t count = std::min(part.size(), left);
    if (!std::equal(next, next + count, PySequence_Fast_ITEMS(part.ptr()))) return false;
    next += count;
    left -= count;
  }
  return true;
}

// Optimizer steps.
class StepPlan : public Runner {
 public:
  using Slots = std::vector<std::tuple<int, int, std::vector<py::tuple>>>;

  // Each slot is its limit, its capacity and its members. `filters` has the matrices of the first
  // slots, if those are layers of ogl-filter.
  StepPlan(const Slots& slots, const py::tuple& effective, const py::tuple& learning,
           const std::vector<py::tuple>& filters, float decay, bool keeps_norm,
           const std::string& rule, py::handle executor)
      : Runner(effective, learning),
        rule_(rule_named(rule)),
        decay_(decay),
        keeps_norm_(keeps_norm) {
    if (rule_ != Rule::kSgd && !filters.empty()) throw py::value_error("filters need SGD");
    for (const auto& [limit, capacity, members] : slots) {
      std::vector<Segment> segments;
      bool is_native = true;
      for (const py::tuple& member : members) {
        is_native &=
            parameters_.emplace_back(member, device(), rule_).describe(segments.emplace_back());
        tensors_.push_back(parameters_.back().weight.tensor);
        slot_of_.push_back(static_cast<int>(layout.slots.size()));
      }
      Filter filter{};
      if (layout.slots.size() < filters.size()) {
        if (capacity != 0 || members.size() != 1)
          throw py::value_error("a filter takes one tensor");
        filter = parameters_.back().attach_filter(filters[layout.slots.size()]);
        is_native &= filter.groups > 0;
      }
      layout.add_slot(limit, capacity, segments, filter);
      is_native_.push_back(is_native);
    }
    start(executor);
    for (size_t i = 0; i < slots.size(); ++i) {
      is_native_[i] = is_native_[i] && accepts(layout.slots[i]);
    }
  }

  // Returns two lists of active slots: those left to the twin, and those that were filtered. Or
  // None if the plan is stale. Every tensor is checked before any is changed.
  py::object step(const std::vector<py::tuple>& groups, py::handle grad_scale,
                  py::handle found_inf) {
    if (!is_current()) return py::none();
    Call call;
    call.context.grad_scale = scalar_of(grad_scale, "grad_scale");
    call.context.found_inf = scalar_of(found_inf, "found_inf");
    call.context.covariance_decay = decay_;
    call.context.keeps_norm = keeps_norm_;
    call.context.rule = rule_;
    for (const py::tuple& group : groups) call.groups.push_back(settings_of(group));

    std::vector<Found> found = find_gradients();  // keeps them alive while the GIL is released
    py::list changed, left, filtered;
    for (size_t i = 0; i < found.size();) {
      const int index = slot_of_[found[i].parameter];
      const Slot& slot = layout.slots[index];
      const size_t first = i;
      for (; i < found.size() && slot_of_[found[i].parameter] == index; ++i) {
        if (i + 2 < found.size()) parameters_[found[i + 2].parameter].prefetch();
        const Parameter& parameter = parameters_[found[i].parameter];
        if (!parameter.is_current(call.groups)) return py::none();
        py::object& gradient = found[i].gradient;
        if (!is_native_[index]) view_like(gradient, parameter.weight.view, "a gradient");
        call.gradients.push_back(is_native_[index] ? parameter.gradient_data(gradient) : nullptr);
        changed.append(parameter.weight.tensor.object);
      }
      const int active = static_cast<int>(i - first);
      if (slot.size == 0 && rule_ == Rule::kSgd) continue;  // AdamW counts even an empty step
      if (slot.size > 0 && is_native_[index] && active == slot.segments) {
        call.active.push_back({index, static_cast<int32_t>(first)});
        if (slot.filter.groups > 0) filtered.append(index);
      } else {
        left.append(index);
      }
    }
    torch->increment_version(changed);
    run(Mode::kStep, call);
    return py::make_tuple(left, filtered);
  }

 private:
  struct Found {
    size_t parameter;
    py::object gradient;
  };

  std::vector<Found> find_gradients() const {
    constexpr size_t kAhead = 8;
    std::vector<Found> found;
    for (size_t p = 0; p < tensors_.size(); ++p) {
      if (p + kAhead < tensors_.size()) tensors_[p + kAhead].prefetch(64);
      py::object gradient = torch->grad(tensors_[p].object);
      if (gradient.is_none()) continue;
      prefetch(&parameters_[p], sizeof(Parameter));
      found.push_back({p, std::move(gradient)});
    }
    return found;
  }

  const float* scalar_of(py::handle value, const char* name) const {
    if (value.is_none()) return nullptr;
    return view_like(value, {nullptr, DType::kFloat32, device()}, name).as<float>();
  }

  // From the SgdSettings or AdamWSettings of ogl_ext/kernels/rules.py.
  Settings settings_of(const py::tuple& group) const {
    const py::object lr = group[0];
    Settings settings{};
    if (is_tensor(lr)) {
      settings.lr_on_device = scalar_of(lr, "lr");
    } else {
      settings.lr = lr.cast<float>();
    }
    if (rule_ == Rule::kSgd) {
      settings.momentum = group[1].cast<float>();
      settings.weight_decay = group[2].cast<float>();
      settings.nesterov = group[3].cast<bool>();
    } else {
      const auto [beta1, beta2] = group[1].cast<std::pair<double, double>>();
      settings.first = Average::of(beta1);
      settings.second = Average::of(beta2);
      settings.eps = group[2].cast<float>();
      settings.weight_decay = group[3].cast<float>();
    }
    return settings;
  }

  std::vector<Parameter> parameters_;  // one per segment
  std::vector<Hinted> tensors_;        // the same, packed for the scan that finds the active ones
  std::vector<int> slot_of_;
  std::vector<bool> is_native_;  // one per slot
  Rule rule_;
  float decay_;
  bool keeps_norm_;
};

}  // namespace

void bind_step_plan(py::module_& module) {
  using namespace py::literals;

  module.def("same_objects", &same_objects);
  py::class_<StepPlan>(module, "StepPlan")
      .def(py::init<const StepPlan::Slots&, const py::tuple&, const py::tuple&,
                    const std::vector<py::tuple>&, float, bool, const std::string&, py::handle>(),
           "slots"_a, "effective"_a, "learning"_a, "filters"_a = py::list(), "decay"_a = 1.0f,
           "keeps_norm"_a = false, "rule"_a = "sgd", "executor"_a = py::none())
      .def("step", &StepPlan::step);
}

}  // namespace ogl
