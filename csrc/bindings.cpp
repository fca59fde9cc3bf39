// The only file that knows pybind11. It turns Python tensors into checked views, without libtorch.
#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <string>

#include "build_info.h"
#include "cpu/dispatch.h"
#include "cpu/roofline.h"
#include "layers/graph.h"
#include "tensor_view.h"

namespace py = pybind11;

namespace ogl {
namespace {

// ---- Tensors ----

py::object checked(PyObject* result) {
  if (result == nullptr) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result);
}

// A method or property of a torch base class, looked up once. That is faster than a lookup by
// name, and an attribute set on an instance cannot stand in for it.
class Member {
 public:
  Member(py::handle type, const char* name) : member_(py::object(type.attr(name)).release()) {}

  py::object operator()(py::handle self) const {
    PyObject* member = member_.ptr();
    if (PyCallable_Check(member)) return checked(PyObject_CallOneArg(member, self.ptr()));
    return checked(Py_TYPE(member)->tp_descr_get(member, self.ptr(), nullptr));
  }

  int64_t integer(py::handle self) const { return PyLong_AsLongLong((*this)(self).ptr()); }
  bool flag(py::handle self) const { return (*this)(self).ptr() == Py_True; }

 private:
  py::handle member_;
};

struct Torch {
  py::object module = py::module_::import("torch");
  py::object tensor = module.attr("Tensor");
  py::object storage = module.attr("UntypedStorage");
  py::object get_num_threads = module.attr("get_num_threads");
  // In the order of DType.
  py::object dtypes[5] = {module.attr("float32"), module.attr("float64"), module.attr("int32"),
                          module.attr("int64"), module.attr("uint8")};
  Member dtype{tensor, "dtype"}, shape{tensor, "shape"}, stride{tensor, "stride"};
  Member is_cpu{tensor, "is_cpu"}, is_cuda{tensor, "is_cuda"}, get_device{tensor, "get_device"};
  Member is_neg{tensor, "is_neg"}, element_size{tensor, "element_size"};
  Member data_ptr{tensor, "data_ptr"}, untyped_storage{tensor, "untyped_storage"};
  Member storage_ptr{storage, "data_ptr"}, storage_bytes{storage, "nbytes"};
};

const Torch* torch = nullptr;  // set at import and never freed: Python may be gone by then

int thread_count() { return torch->get_num_threads().cast<int>(); }

std::string describe(py::handle value) { return py::str(value).cast<std::string>(); }

// Raises unless `tensor` is a strided CPU or CUDA tensor whose storage holds all of it. The view
// is valid while the caller keeps the tensor alive.
TensorView view_of(py::handle tensor, const char* name = "a tensor") {
  if (!PyObject_TypeCheck(tensor.ptr(), reinterpret_cast<PyTypeObject*>(torch->tensor.ptr()))) {
    throw py::type_error(std::string(name) + " must be a torch.Tensor, not " +
                         Py_TYPE(tensor.ptr())->tp_name);
  }
  const auto refuse = [&](const std::string& cause) {
    throw py::value_error(std::string(name) + " " + cause);
  };
  TensorView view;
  if (!torch->is_cpu.flag(tensor)) {
    if (!torch->is_cuda.flag(tensor)) {
      refuse("must be on a CPU or CUDA device, not " + describe(tensor.attr("device")));
    }
    view.device = static_cast<int>(torch->get_device.integer(tensor));
  }
  const py::object dtype = torch->dtype(tensor);
  int index = 0;
  while (index < static_cast<int>(DType::kOther) && !dtype.is(torch->dtypes[index])) ++index;
  view.dtype = static_cast<DType>(index);

  py::tuple shape, strides;
  py::object storage;
  try {
    view.data = reinterpret_cast<void*>(torch->data_ptr.integer(tensor));
    storage = torch->untyped_storage(tensor);
    shape = torch->shape(tensor);
    strides = torch->stride(tensor);
  } catch (const py::error_already_set& error) {
    if (!error.matches(PyExc_RuntimeError)) throw;
    refuse("must be a dense tensor with its own memory: " + describe(error.value()));
  }
  if (shape.size() > kMaxDims) refuse("has more than " + std::to_string(kMaxDims) + " dimensions");
  if (torch->is_neg.flag(tensor)) refuse("is a lazily negated view; call resolve_neg() on it");
  view.dims = static_cast<int>(shape.size());
  for (int d = 0; d < view.dims; ++d) {
    view.shape[d] = PyLong_AsLongLong(PyTuple_GET_ITEM(shape.ptr(), d));
    view.strides[d] = PyLong_AsLongLong(PyTuple_GET_ITEM(strides.ptr(), d));
  }
  if (view.numel() == 0) return view;

  const int64_t item = view.dtype == DType::kFloat32 ? 4 : torch->element_size.integer(tensor);
  const int64_t start = torch->storage_ptr.integer(storage);
  const int64_t offset = reinterpret_cast<int64_t>(view.data) - start;
  if (start == 0 || offset < 0 ||
      offset + view.span() * item > torch->storage_bytes.integer(storage)) {
    refuse("reaches past the end of its storage");
  }
  if (reinterpret_cast<int64_t>(view.data) % item != 0) refuse("is not aligned in memory");
  return view;
}

// ---- The build and the machine ----

void bind_machine(py::module_& module) {
  module.attr("source_hash") = kSourceHash;
  module.attr("cuda_absent") = kCudaAbsent;
  module.def("supported_isas", &cpu::supported_isas);
  module.def("current_isa", &cpu::current_isa);
  module.def("set_isa", &cpu::set_isa);
  module.def("read_floats", [](py::handle tensor) {
    const TensorView view = view_of(tensor);
    if (view.dtype != DType::kFloat32 || view.device != kCpu || !view.is_contiguous()) {
      throw py::value_error("read_floats takes a contiguous float32 CPU tensor");
    }
    return OGL_DISPATCH(read_floats)(view.as<float>(), view.numel(), thread_count());
  });
  module.def("multiply_add",
             [](int64_t rounds) { return OGL_DISPATCH(multiply_add)(rounds, thread_count()); });
}

// ---- Layers ----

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
          fields[8].is_none() ? std::nullopt : std::optional(norm_of(fields[8]))};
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

void bind_layers(py::module_& module) {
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

}  // namespace
}  // namespace ogl

PYBIND11_MODULE(_ogl_native, module) {
  ogl::torch = new ogl::Torch;
  ogl::bind_machine(module);
  ogl::bind_layers(module);
}
