// What was built, which instruction set runs, and the probes of the machine's limits.
#include "bindings/tensors.h"
#include "build_info.h"
#include "cpu/dispatch.h"
#include "cpu/roofline.h"

namespace ogl {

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

}  // namespace ogl
