// A file of its own so that the emulator's build can present CPU tensors as CUDA tensors.
#include "python/exchange.h"

namespace pg::python {

const DLPackExchangeAPI* exchange_api(pybind11::handle tensor_type) {
  const pybind11::capsule capsule = tensor_type.attr("__dlpack_c_exchange_api__");
  const auto* header = capsule.get_pointer<const DLPackExchangeAPIHeader>();
  while (header && header->version.major != DLPACK_MAJOR_VERSION) header = header->prev_api;
  if (!header)
    throw pybind11::import_error("this torch uses a newer DLPack: rebuild pyguard_kernels");
  return reinterpret_cast<const DLPackExchangeAPI*>(header);
}

}  // namespace pg::python
