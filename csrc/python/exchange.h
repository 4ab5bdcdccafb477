#pragma once

#include <dlpack.h>
#include <pybind11/pybind11.h>

namespace pg::python {

// torch's table of DLPack functions.
const DLPackExchangeAPI* exchange_api(pybind11::handle tensor_type);

}  // namespace pg::python
