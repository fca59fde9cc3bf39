// The only file that knows pybind11. It turns Python tensors into checked views, without libtorch.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <string>

#include "build_info.h"
#include "cpu/dispatch.h"
#include "cpu/roofline.h"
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

}  // namespace
}  // namespace ogl

PYBIND11_MODULE(_ogl_native, module) {
  ogl::torch = new ogl::Torch;
  ogl::bind_machine(module);
}
