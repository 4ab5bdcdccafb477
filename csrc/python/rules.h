#pragma once

#include <pybind11/pybind11.h>

#include "core/predicate.h"

namespace pg::python {

// `rule` is a tuple that starts (test, low, high, ignore_index), as diagnosis/evidence.py defines.
Predicate predicate_of(PyObject* rule, DType dtype);

}  // namespace pg::python
