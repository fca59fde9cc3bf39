// Tensors that a plan holds on to between calls.
#pragma once

#include "bindings/tensors.h"

namespace ogl {

// A step's checks touch thousands of small objects that the forward and backward passes have
// pushed out of the cache. Fetched one at a time, they would cost as much as the kernels.
inline void prefetch(const void* address, size_t bytes) {
  for (size_t at = 0; at < bytes; at += 64) {
    __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(address) + at));
  }
}

// A tensor or a storage, with the address of torch's object behind it, which is only prefetched.
struct Hinted {
  py::object object;
  const void* behind = nullptr;

  explicit Hinted(py::handle value) : object(py::reinterpret_borrow<py::object>(value)) {
    const py::object address = py::getattr(value, "_cdata", py::none());
    if (py::isinstance<py::int_>(address))
      behind = reinterpret_cast<void*>(address.cast<uintptr_t>());
  }

  void prefetch(size_t bytes_behind) const {
    ogl::prefetch(object.ptr(), 1);
    ogl::prefetch(behind, bytes_behind);
  }
};

// A tensor whose address a plan has recorded. Holding the storage keeps that address its own.
struct Pinned {
  TensorView view;
  Hinted tensor, storage;
  int64_t bytes;

  Pinned(py::handle value, const char* name)
      : view(view_of(value, name)),
        tensor(value),
        storage(torch->untyped_storage(value)),
        bytes(torch->storage_bytes.integer(storage.object)) {}

  void prefetch() const {
    tensor.prefetch(256);
    storage.prefetch(128);
  }

  bool is_current() const {
    if (torch->storage_bytes.integer(storage.object) != bytes) return false;
    if (view.data != nullptr && quick_data(tensor.object, view) == view.data) return true;
    const TensorView now = view_of(tensor.object);
    return now.data == view.data && has_layout(now, view);
  }
};

}  // namespace ogl
