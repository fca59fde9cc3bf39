// This folder alone knows pybind11. Each file binds one thing, and module.cpp lists them.
#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

namespace py = pybind11;

namespace ogl {

void bind_machine(py::module_& module);
void bind_space_plan(py::module_& module);
void bind_step_plan(py::module_& module);
void bind_cell_plan(py::module_& module);

}  // namespace ogl
