// Stands in for csrc/cuda/platform.cuh.
#pragma once

#include <cuda_runtime.h>

#include <functional>
#include <type_traits>

namespace emulator {

cudaError_t enqueue(std::function<void()> thread_body, dim3 grid, unsigned threads,
                    size_t argument_bytes, cudaStream_t stream);
// Fills shared memory with garbage on its first use in each block.
void claim_shared(void* memory, size_t bytes, uint64_t& last_block);

}  // namespace emulator

namespace pg::cuda {

template <class... Arguments>
cudaError_t launch_kernel(void (*kernel)(Arguments...), dim3 grid, unsigned threads,
                          cudaStream_t stream, const std::decay_t<Arguments>&... arguments) {
  return emulator::enqueue([=] { kernel(arguments...); }, grid, threads, (sizeof(Arguments) + ...),
                           stream);
}

template <class T>
T& block_shared() {
  static T instance;
  static uint64_t last_block = 0;
  emulator::claim_shared(&instance, sizeof(T), last_block);
  return instance;
}

void store_to_host(int64_t* address, int64_t value);
int64_t load_from_host(const int64_t* address);

}  // namespace pg::cuda
