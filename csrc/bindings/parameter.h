// A parameter in a plan, with its optimizer state.
#pragma once

#include <optional>
#include <vector>

#include "bindings/pinned.h"
#include "ogl/executor.h"

namespace ogl {

// Made from the Member of ogl_ext/kernels/rules.py.
struct Parameter {
  // Where `buffers` has each tensor of the state. SGD has only the first, and only with momentum.
  enum { kMomentum, kSecondMoment, kSteps, kBuffers };

  Pinned weight;
  py::dict state;
  int group;
  Rule rule;
  std::vector<Pinned> filter_state;
  std::optional<Pinned> buffers[kBuffers];

  Parameter(const py::tuple& member, int device, Rule rule)
      : weight(member[0], "a parameter"),
        state(member[1]),
        group(member[2].cast<int>()),
        rule(rule) {
    if (weight.view.dtype != DType::kFloat32 || weight.view.device != device) {
      throw py::value_error("parameters must be float32, and on " + device_name(device));
    }
    for (int b = 0; b < buffer_count(); ++b) {
      if (PyObject* found = in_state(b))
        buffers[b].emplace(found, "a tensor of the optimizer's state");
    }
  }

  int buffer_count() const { return rule == Rule::kAdamW ? kBuffers : 1; }

  PyObject* in_state(int b) const {
    const py::object& key = rule == Rule::kAdamW ? torch->adamw_keys[b] : torch->momentum_key;
    PyObject* found = PyDict_GetItem(state.ptr(), key.ptr());
    return found == Py_None ? nullptr : found;
  }

  // Returns false if the kernels cannot walk this parameter and its state.
  bool describe(Segment& segment) const {
    const TensorView scalar{nullptr, DType::kFloat32, weight.view.device};
    bool fits = describe_order(weight.view, segment);
    const auto data_of = [&](int b, const TensorView& like) -> float* {
      if (!buffers[b]) return nullptr;
      fits &= has_layout(buffers[b]->view, like);
      return buffers[b]->view.as<float>();
    };
    segment.weight = weight.view.as<float>();
    segment.momentum = data_of(kMomentum, weight.view);
    segment.second_moment = data_of(kSecondMoment, weight.view);
    segment.steps = data_of(kSteps, scalar);
    segment.group = group;
    return fits;
  }

  void prefetch() const {
    weight.prefetch();
    for (int b = 0; b < buffer_count(); ++b) {
      if (buffers[b]) buffers[b]->prefetch();
    }
    ogl::prefetch(state.ptr(), 1);
  }

  bool is_current(const std::vector<Settings>& groups) const {
    if (!weight.is_current()) return false;
    for (const Pinned& matrix : filter_state) {
      if (!matrix.is_current()) return false;
    }
    if (groups.at(group).momentum == 0 && rule == Rule::kSgd) return true;
    for (int b = 0; b < buffer_count(); ++b) {
      const std::optional<Pinned>& buffer = buffers[b];
      if (!buffer || in_state(b) != buffer->tensor.object.ptr() || !buffer->is_current())
        return false;
    }
    return true;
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

}  // namespace ogl
