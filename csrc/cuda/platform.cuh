// What needs nvcc's own syntax or a real card. tests/emulator/ has its own version of
// this file, and compiles everything else in this folder as it is.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>

namespace pg::cuda {

template <class... Arguments>
cudaError_t launch_kernel(void (*kernel)(Arguments...), dim3 grid, unsigned threads,
                          cudaStream_t stream, const std::decay_t<Arguments>&... arguments) {
  const void* pointers[] = {&arguments...};
  return cudaLaunchKernel(reinterpret_cast<const void*>(kernel), grid, dim3(threads),
                          const_cast<void**>(pointers), 0, stream);
}

// The block's one instance of T. It starts with garbage.
template <class T>
__device__ __forceinline__ T& block_shared() {
  __shared__ T instance;
  return instance;
}

// For a word that other threads change meanwhile. These order nothing: that takes a fence.
__device__ __forceinline__ unsigned long long load_relaxed(const unsigned long long* address) {
  unsigned long long value;
  asm volatile("ld.relaxed.gpu.u64 %0, [%1];" : "=l"(value) : "l"(address) : "memory");
  return value;
}

__device__ __forceinline__ void store_relaxed(unsigned long long* address,
                                              unsigned long long value) {
  asm volatile("st.relaxed.gpu.u64 [%0], %1;" : : "l"(address), "l"(value) : "memory");
}

// One instruction of the special function unit each. Flushing denormals is asked for here, where
// it is harmless, and not of the compiler, where it would hide a negative denormal from a check.
__device__ __forceinline__ float rough_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

__device__ __forceinline__ float rough_log2(float x) {
  asm("lg2.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

__device__ __forceinline__ float rough_reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Plain stores and loads: atomics on host memory are not atomic across PCIe.
__device__ __forceinline__ void store_to_host(int64_t* address, int64_t value) {
  *static_cast<volatile int64_t*>(address) = value;
}

__device__ __forceinline__ int64_t load_from_host(const int64_t* address) {
  return *static_cast<const volatile int64_t*>(address);
}

}  // namespace pg::cuda
