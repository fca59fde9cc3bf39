// `SpacePlan`, which runs a GradientSpace.
#include <string>
#include <tuple>
#include <vector>

#include "bindings/runner.h"

namespace ogl {
namespace {

// Updates and projections of free-standing vectors.
class SpacePlan : public Runner {
 public:
  // A shape is a slot's size, limit and capacity.
  SpacePlan(const std::vector<std::tuple<int64_t, int, int>>& shapes, const py::tuple& bases,
            py::handle executor)
      : Runner(bases, bases) {
    for (const auto& [size, limit, capacity] : shapes) {
      layout.add_slot(limit, capacity, {Segment{nullptr, nullptr, 0, size, 1, 1, 0}});
    }
    start(executor);
  }

  // Returns false, having changed nothing, if the plan is stale.
  bool apply(Mode mode, const py::tuple& vectors) {
    if (vectors.size() != layout.slots.size()) {
      throw py::value_error("expected " + std::to_string(layout.slots.size()) +
                            " vectors, one per slot, not " + std::to_string(vectors.size()));
    }
    if (!is_current()) return false;
    Call call;
    py::list changed;
    for (int index = 0; index < static_cast<int>(layout.slots.size()); ++index) {
      const py::handle vector = PyTuple_GET_ITEM(vectors.ptr(), index);
      if (vector.is_none()) continue;
      float* data = data_of(vector, index);
      if (layout.slots[index].capacity == 0) continue;
      call.active.push_back({index, static_cast<int32_t>(call.gradients.size())});
      call.gradients.push_back(data);
      if (mode == Mode::kProject) changed.append(vector);
    }
    if (mode == Mode::kProject) {
      refuse_overlaps(layout, call);
      torch->increment_version(changed);
    }
    run(mode, call);
    return true;
  }

 private:
  float* data_of(py::handle vector, int index) const {
    const TensorView like{nullptr, DType::kFloat32, device(), 1, {layout.slots[index].size}, {1}};
    if (float* data = quick_checked_data(vector, like)) return data;
    const std::string name = "the vector of slot " + std::to_string(index);
    const TensorView view = view_like(vector, like, name);
    if (!view.is_contiguous()) throw py::value_error(name + " must be dense and contiguous");
    return view.as<float>();
  }
};

}  // namespace

void bind_space_plan(py::module_& module) {
  using namespace py::literals;

  py::class_<SpacePlan>(module, "SpacePlan")
      .def(py::init<const std::vector<std::tuple<int64_t, int, int>>&, const py::tuple&,
                    py::handle>(),
           "shapes"_a, "bases"_a, "executor"_a = py::none())
      .def("update",
           [](SpacePlan& plan, const py::tuple& v) { return plan.apply(Mode::kLearn, v); })
      .def("project",
           [](SpacePlan& plan, const py::tuple& v) { return plan.apply(Mode::kProject, v); });
}

}  // namespace ogl
