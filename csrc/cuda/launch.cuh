#pragma once

#include "cuda/platform.cuh"
#include "cuda/slots.h"

namespace pg::cuda {

template <class Kernel, class... Arguments>
void launch(Kernel kernel, dim3 grid, int threads, Stream stream, const Arguments&... arguments) {
  require_success(launch_kernel(kernel, grid, threads, handle_of(stream), arguments...));
}

// Kernels stride over their tiles, so a grid may be smaller than the work.
inline unsigned grid_for(int64_t tiles, int64_t most) {
  return greater<int64_t>(lesser(tiles, most), 1);
}

}  // namespace pg::cuda
