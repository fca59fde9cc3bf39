// `cell_forward` and its `CellPlan`, which run a graph of fused layers.
#include <pybind11/numpy.h>

#include <memory>
#include <optional>
#include <vector>

#include "bindings/tensors.h"
#include "layers/graph.h"

namespace ogl {
namespace {

layers::Tensors views_of(const py::tuple& tensors) {
  layers::Tensors views;
  views.reserve(tensors.size());
  for (py::handle tensor : tensors) views.push_back(view_of(tensor));
  return views;
}

// The tuples that these read are defined in ogl_ext/layers/graph.py. The caller keeps them alive.
layers::BatchNorm norm_of(const py::tuple& fields) {
  const auto statistic = [&](int index) {
    return fields[index].is_none() ? std::nullopt : std::optional(view_of(fields[index]));
  };
  return {fields[0].cast<int>(),
          fields[1].cast<int>(),
          statistic(2),
          statistic(3),
          statistic(4),
          fields[5].cast<bool>(),
          fields[6].cast<std::optional<double>>(),
          fields[7].cast<double>()};
}

layers::Unit unit_of(const py::tuple& fields) {
  return {{static_cast<layers::Kind>(fields[0].cast<int>()),
           static_cast<layers::Activation>(fields[1].cast<int>()), fields[2].cast<int>(),
           fields[3].cast<int>(), fields[4].cast<int>(), fields[5].cast<int>()},
          fields[6].cast<bool>(),
          fields[7].cast<std::vector<int>>(),
          fields[8].is_none() ? std::nullopt : std::optional(norm_of(fields[8])),
          fields.size() > 9 ? fields[9].cast<int>() : layers::kNone};
}

layers::Graph graph_of(const py::tuple& fields) {
  layers::Graph graph{fields[0].cast<int>(), {}, fields[2].cast<std::vector<int>>()};
  for (py::handle node : py::tuple(fields[1])) {
    auto& branches = graph.nodes.emplace_back();
    for (py::handle item : node.cast<py::tuple>()) {
      const auto branch = item.cast<py::tuple>();
      branches.push_back({branch[0].cast<int>(), branch[1].cast<int>(), branch[2].cast<int>(), {}});
      for (py::handle unit : py::tuple(branch[3])) {
        branches.back().units.push_back(unit_of(unit.cast<py::tuple>()));
      }
    }
  }
  return graph;
}

// A NumPy array that shares the result's memory: the way to a tensor that needs no libtorch.
py::object array_of(const layers::Result& result, const TensorView& like = {}) {
  if (!result.memory) return py::none();
  using Owner = std::shared_ptr<layers::Buffer>;
  const py::capsule owner(new Owner(result.memory),
                          [](void* pointer) { delete static_cast<Owner*>(pointer); });
  const layers::Map& map = result.map;
  if (map.data == nullptr) {
    const std::vector<int64_t> shape(like.shape.begin(), like.shape.begin() + like.dims);
    return py::array_t<float>(shape, result.memory->data(), owner);
  }
  const int64_t item = sizeof(float), pixel = item * map.pitch;
  return py::array_t<float>(
      std::vector<int64_t>{map.batch, map.channels, map.height, map.width},
      std::vector<int64_t>{pixel * map.pixels(), item, pixel * map.width, pixel}, map.data, owner);
}

}  // namespace

void bind_cell_plan(py::module_& module) {
  py::class_<layers::Plan>(module, "CellPlan")
      .def_readonly("keeps_output", &layers::Plan::keeps_output)
      .def("backward", [](layers::Plan& plan, const py::tuple& tensors, py::handle gradient) {
        const layers::Tensors views = views_of(tensors);
        const TensorView upstream = view_of(gradient, "the gradient");
        const int threads = thread_count();
        std::vector<layers::Result> results;
        {
          const py::gil_scoped_release unlocked;
          results = layers::backward(plan, views, upstream, threads);
        }
        py::list arrays;
        for (size_t i = 0; i < results.size(); ++i) arrays.append(array_of(results[i], views[i]));
        return arrays;
      });
  module.def("cell_forward", [](const py::tuple& graph, const py::tuple& tensors,
                                const std::vector<bool>& wanted, bool track) {
    const layers::Tensors views = views_of(tensors);
    auto plan = std::make_unique<layers::Plan>(graph_of(graph), views, wanted);
    const int threads = thread_count();
    layers::Result output;
    {
      const py::gil_scoped_release unlocked;
      output = layers::forward(*plan, views, track, threads);
    }
    return py::make_tuple(array_of(output), std::move(plan));
  });
  module.def("release_cached_memory", &layers::release_cached_memory);
}

}  // namespace ogl
