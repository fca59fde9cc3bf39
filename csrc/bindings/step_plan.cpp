// `StepPlan`, which runs the steps of OrthogonalSGD and FilteredSGD.
#include <optional>
#include <tuple>
#include <vector>

#include "bindings/runner.h"

namespace ogl {
namespace {

// A parameter in a plan, made from the Member of ogl_ext/kernels/twin.py.
struct Parameter {
  Pinned weight;
  std::optional<Pinned> momentum;
  std::vector<Pinned> filter_state;
  py::dict state;
  int group;

  Parameter(const py::tuple& member, int device)
      : weight(member[0], "a parameter"), state(member[1]), group(member[2].cast<int>()) {
    if (weight.view.dtype != DType::kFloat32 || weight.view.device != device) {
      throw py::value_error("parameters must be float32, and on " + device_name(device));
    }
    if (buffer() != nullptr) momentum.emplace(buffer(), "a momentum buffer");
  }

  PyObject* buffer() const {
    PyObject* found = PyDict_GetItem(state.ptr(), torch->momentum_key.ptr());
    return found == Py_None ? nullptr : found;
  }

  // Returns false if the kernels cannot walk this parameter and its momentum.
  bool describe(Segment& segment) const {
    segment.weight = weight.view.as<float>();
    segment.momentum = momentum ? momentum->view.as<float>() : nullptr;
    segment.group = group;
    return describe_order(weight.view, segment) &&
           (!momentum || has_layout(momentum->view, weight.view));
  }

  bool is_current(const std::vector<Settings>& groups) const {
    if (!weight.is_current()) return false;
    for (const Pinned& matrix : filter_state) {
      if (!matrix.is_current()) return false;
    }
    if (groups.at(group).momentum == 0) return true;
    return momentum && buffer() == momentum->tensor.object.ptr() && momentum->is_current();
  }

  // `matrices` are the covariance and the filter, or empty.
  Filter attach_filter(const py::tuple& matrices) {
    for (py::handle matrix : matrices) filter_state.emplace_back(matrix, "a tensor of a filter");
    if (filter_state.empty()) return {};
    return filter_of(filter_state[0].view, filter_state.at(1).view, weight.view);
  }

  // A gradient in another order than its parameter is replaced by a copy.
  float* gradient_data(py::object& gradient) const {
    if (float* data = quick_checked_data(gradient, weight.view)) return data;
    const TensorView view = view_like(gradient, weight.view, "a gradient");
    if (has_layout(view, weight.view)) return view.as<float>();
    const py::object copy = torch->module.attr("empty_like")(weight.tensor.object);
    gradient = copy.attr("copy_")(gradient.attr("detach")());
    const TensorView copied = view_of(gradient);
    if (!has_layout(copied, weight.view))
      throw py::value_error("a gradient could not be reordered");
    return copied.as<float>();
  }
};

// Optimizer steps.
class StepPlan : public Runner {
 public:
  using Slots = std::vector<std::tuple<int, int, std::vector<py::tuple>>>;

  // Each slot is its limit, its capacity and its members. `filters` has the matrices of the first
  // slots, if those are layers of ogl-filter.
  StepPlan(const Slots& slots, const py::tuple& effective, const py::tuple& learning,
           const std::vector<py::tuple>& filters, float decay, bool keeps_norm, py::handle executor)
      : Runner(effective, learning), decay_(decay), keeps_norm_(keeps_norm) {
    for (const auto& [limit, capacity, members] : slots) {
      std::vector<Segment> segments;
      bool is_native = true;
      for (const py::tuple& member : members) {
        is_native &= parameters_.emplace_back(member, device()).describe(segments.emplace_back());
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
    for (const py::tuple& group : groups) call.groups.push_back(settings_of(group));

    std::vector<Found> found = find_gradients();  // keeps them alive while the GIL is released
    py::list changed, left, filtered;
    for (size_t i = 0; i < found.size();) {
      const int index = slot_of_[found[i].parameter];
      const Slot& slot = layout.slots[index];
      const size_t first = i;
      for (; i < found.size() && slot_of_[found[i].parameter] == index; ++i) {
        prefetch_ahead(found, i);
        const Parameter& parameter = parameters_[found[i].parameter];
        if (!parameter.is_current(call.groups)) return py::none();
        py::object& gradient = found[i].gradient;
        if (!is_native_[index]) view_like(gradient, parameter.weight.view, "a gradient");
        call.gradients.push_back(is_native_[index] ? parameter.gradient_data(gradient) : nullptr);
        changed.append(parameter.weight.tensor.object);
      }
      const int active = static_cast<int>(i - first);
      if (slot.size == 0) continue;
      if (is_native_[index] && active == slot.segments) {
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

  void prefetch_ahead(const std::vector<Found>& found, size_t i) const {
    if (i + 2 >= found.size()) return;
    const Parameter& parameter = parameters_[found[i + 2].parameter];
    parameter.weight.prefetch();
    if (parameter.momentum) parameter.momentum->prefetch();
    prefetch(parameter.state.ptr(), 1);
  }

  const float* scalar_of(py::handle value, const char* name) const {
    if (value.is_none()) return nullptr;
    return view_like(value, {nullptr, DType::kFloat32, device()}, name).as<float>();
  }

  // From the Settings of ogl_ext/kernels/twin.py.
  Settings settings_of(const py::tuple& group) const {
    const py::object lr = group[0];
    const bool on_device = is_tensor(lr);
    return {on_device ? scalar_of(lr, "lr") : nullptr, on_device ? 0 : lr.cast<float>(),
            group[1].cast<float>(), group[2].cast<float>(), group[3].cast<bool>()};
  }

  std::vector<Parameter> parameters_;  // one per segment
  std::vector<Hinted> tensors_;        // the same, packed for the scan that finds the active ones
  std::vector<int> slot_of_;
  std::vector<bool> is_native_;  // one per slot
  float decay_;
  bool keeps_norm_;
};

}  // namespace

void bind_step_plan(py::module_& module) {
  using namespace py::literals;

  py::class_<StepPlan>(module, "StepPlan")
      .def(py::init<const StepPlan::Slots&, const py::tuple&, const py::tuple&,
                    const std::vector<py::tuple>&, float, bool, py::handle>(),
           "slots"_a, "effective"_a, "learning"_a, "filters"_a = py::list(), "decay"_a = 1.0f,
           "keeps_norm"_a = false, "executor"_a = py::none())
      .def("step", &StepPlan::step);
}

}  // namespace ogl
