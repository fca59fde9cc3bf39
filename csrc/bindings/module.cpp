#include "bindings/module.h"

#include "bindings/torch_api.h"

PYBIND11_MODULE(_ogl_native, module) {
  ogl::torch = new ogl::Torch;
  ogl::bind_machine(module);
  ogl::bind_space_plan(module);
  ogl::bind_step_plan(module);
  ogl::bind_cell_plan(module);
}
