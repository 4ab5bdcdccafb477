#pragma once

#include <pybind11/pybind11.h>

namespace pg::python {

void bind_losses(pybind11::module_& module);

}  // namespace pg::python
