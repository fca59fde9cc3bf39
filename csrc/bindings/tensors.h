// From Python tensors to checked views.
#pragma once

#include <string>

#include "bindings/torch_api.h"
#include "tensor_view.h"

namespace ogl {

bool is_tensor(py::handle value);
bool has_layout(const TensorView& view, const TensorView& like);
std::string device_name(int device);

// Raises unless `tensor` is a strided CPU or CUDA tensor whose storage holds all of it. The view
// is valid while the caller keeps the tensor alive.
TensorView view_of(py::handle tensor, const char* name = "a tensor");

// Raises unless `tensor` has the dtype, device and shape of `like`.
TensorView view_like(py::handle tensor, const TensorView& like, const std::string& name);

// The first element of a float32 tensor that is laid out as `like` is. Null means "ask view_of".
void* quick_data(py::handle tensor, const TensorView& like);

// As quick_data, with the remaining checks of view_of: for a tensor that is seen only once.
float* quick_checked_data(py::handle tensor, const TensorView& like);

}  // namespace ogl
