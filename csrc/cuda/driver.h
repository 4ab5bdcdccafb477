#pragma once

#include <cuda.h>

namespace pg::cuda {

// The driver's context functions, which the runtime does not offer.
struct Driver {
  CUresult (*init)(unsigned);
  CUresult (*get_device)(CUdevice*, int);
  CUresult (*retain_primary)(CUcontext*, CUdevice);
  CUresult (*get_current)(CUcontext*);
  CUresult (*push)(CUcontext);
  CUresult (*pop)(CUcontext*);
};

// Loaded on first use, so that the module imports on a machine without a driver.
const Driver& driver();

}  // namespace pg::cuda
