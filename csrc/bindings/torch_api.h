// The parts of torch that are called through Python, since libtorch is not linked.
#pragma once

#include "bindings/module.h"
#include "dlpack.h"

namespace ogl {

inline py::object checked(PyObject* result) {
  if (result == nullptr) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result);
}

inline py::object interned(const char* text) { return checked(PyUnicode_InternFromString(text)); }

// A method or property of a torch base class, looked up once. That is faster than a lookup by
// name, and an attribute set on an instance cannot stand in for it.
class Member {
 public:
  Member(py::handle type, const char* name)
      : member_(py::object(type.attr(name)).release()),
        is_method_(PyCallable_Check(member_.ptr())) {}

  py::object operator()(py::handle self) const {
    PyObject* member = member_.ptr();
    if (is_method_) return checked(PyObject_CallOneArg(member, self.ptr()));
    return checked(Py_TYPE(member)->tp_descr_get(member, self.ptr(), nullptr));
  }

  int64_t integer(py::handle self) const { return PyLong_AsLongLong((*this)(self).ptr()); }
  bool flag(py::handle self) const { return (*this)(self).ptr() == Py_True; }

 private:
  py::handle member_;
  bool is_method_;
};

// Null if this torch has no version of it that is known here. Everything then works, more slowly.
inline const dlpack::Exchange* exchange_of(py::handle tensor_type) {
  constexpr const char* kName = "dlpack_exchange_api";
  const py::object capsule = py::getattr(tensor_type, "__dlpack_c_exchange_api__", py::none());
  if (!PyCapsule_IsValid(capsule.ptr(), kName)) return nullptr;
  const auto* exchange = static_cast<dlpack::Exchange*>(PyCapsule_GetPointer(capsule.ptr(), kName));
  return exchange->major == dlpack::kMajorVersion && exchange->describe ? exchange : nullptr;
}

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
  Member grad{tensor, "grad"};
  py::object increment_version =
      py::module_::import("torch.autograd.graph").attr("increment_version");
  py::object momentum_key = interned("momentum_buffer");
  py::object adamw_keys[3] = {interned("exp_avg"), interned("exp_avg_sq"), interned("step")};
  const dlpack::Exchange* exchange = exchange_of(tensor);
};

inline const Torch* torch = nullptr;  // set at import and never freed: Python may be gone by then

inline int thread_count() { return torch->get_num_threads().cast<int>(); }

}  // namespace ogl
