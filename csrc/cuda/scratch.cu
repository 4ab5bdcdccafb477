// Static, so that it is zeroed as the code loads: a first check may come during a graph capture.
#include "cuda/slots.h"

namespace pg::cuda {
namespace {

__device__ Scratch scratch[kRingSlots + kGraphSlots];

}  // namespace

Scratch* find_scratch() {
  const RelaxedCapture relaxed;
  void* address;
  require_success(cudaGetSymbolAddress(&address, scratch));
  return static_cast<Scratch*>(address);
}

}  // namespace pg::cuda
