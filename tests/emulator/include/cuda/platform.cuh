// Stands in for csrc/cuda/platform.cuh.
#pragma once

#include <cuda_runtime.h>

#include <functional>
#include <type_traits>

namespace emulator {

cudaError_t enqueue(std::function<void()> thread_body, dim3 grid, unsigned threads,
                    size_t argument_bytes, cudaStream_t stream);
// The running block's variable of that name, which starts as garbage.
void* claim_shared(const void* name, size_t bytes, size_t alignment);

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
  static char name;
  return *static_cast<T*>(emulator::claim_shared(&name, sizeof(T), alignof(T)));
}

unsigned long long load_relaxed(const unsigned long long* address);
void store_relaxed(unsigned long long* address, unsigned long long value);

float rough_exp2(float x);
float rough_log2(float x);
float rough_reciprocal(float x);

void store_to_host(int64_t* address, int64_t value);
int64_t load_from_host(const int64_t* address);

}  // namespace pg::cuda
