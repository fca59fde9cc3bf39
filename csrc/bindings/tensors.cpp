#include "bindings/tensors.h"

#include <vector>

namespace ogl {
namespace {

std::string describe(py::handle value) { return py::str(value).cast<std::string>(); }

bool is_inside(py::handle storage, const void* data, int64_t bytes) {
  const int64_t start = torch->storage_ptr.integer(storage);
  const int64_t offset = reinterpret_cast<int64_t>(data) - start;
  return start != 0 && offset >= 0 && offset + bytes <= torch->storage_bytes.integer(storage);
}

}  // namespace

bool is_tensor(py::handle value) {
  return PyObject_TypeCheck(value.ptr(), reinterpret_cast<PyTypeObject*>(torch->tensor.ptr()));
}

TensorView view_of(py::handle tensor, const char* name) {
  if (!is_tensor(tensor)) {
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
  if (!is_inside(storage, view.data, view.span() * item)) {
    refuse("reaches past the end of its storage");
  }
  if (reinterpret_cast<int64_t>(view.data) % item != 0) refuse("is not aligned in memory");
  return view;
}

bool has_layout(const TensorView& view, const TensorView& like) {
  return view.dtype == like.dtype && view.device == like.device &&
         like.has_layout(view.dims, view.shape.data(), view.strides.data());
}

void* quick_data(py::handle tensor, const TensorView& like) {
  if (torch->exchange == nullptr || like.dtype != DType::kFloat32) return nullptr;
  dlpack::Tensor described;
  if (torch->exchange->describe(tensor.ptr(), &described) != 0) {
    PyErr_Clear();
    return nullptr;
  }
  return described.resembles(like) ? described.data + described.byte_offset : nullptr;
}

float* quick_checked_data(py::handle tensor, const TensorView& like) {
  void* data = is_tensor(tensor) ? quick_data(tensor, like) : nullptr;
  const bool usable = data != nullptr && reinterpret_cast<uintptr_t>(data) % sizeof(float) == 0 &&
                      !torch->is_neg.flag(tensor) &&
                      is_inside(torch->untyped_storage(tensor), data, like.span() * sizeof(float));
  return usable ? static_cast<float*>(data) : nullptr;
}

std::string device_name(int device) {
  return device == kCpu ? "cpu" : "cuda:" + std::to_string(device);
}

TensorView view_like(py::handle tensor, const TensorView& like, const std::string& name) {
  const TensorView view = view_of(tensor, name.c_str());
  if (view.device != like.device) {
    throw py::value_error(name + " must be on " + device_name(like.device) + ", not " +
                          device_name(view.device));
  }
  if (view.dtype != DType::kFloat32) {
    throw py::type_error(name + " must be float32, not " + describe(torch->dtype(tensor)));
  }
  if (view.dims != like.dims || view.shape != like.shape) {
    const auto shape = [](const TensorView& of) {
      return describe(
          py::tuple(py::cast(std::vector(of.shape.begin(), of.shape.begin() + of.dims))));
    };
    throw py::value_error(name + " must have shape " + shape(like) + ", not " + shape(view));
  }
  return view;
}

}  // namespace ogl
