// The part of CUDA's runtime API and device language that csrc/cuda/ uses, for a host compiler.
#pragma once

#include <math.h>

#include <cstddef>
#include <cstdint>

#define __host__
#define __device__
#define __global__
#define __grid_constant__
#define __launch_bounds__(...)
#define __forceinline__ inline
// `__noinline__` is also how the C++ library spells an attribute, where an empty one is harmless.
#define __noinline__

enum cudaError_t {
  cudaSuccess,
  cudaErrorNotReady,
  cudaErrorMemoryAllocation,
  cudaErrorLaunchFailure,
  cudaErrorInsufficientDriver,
  cudaErrorCallRequiresNewerDriver,
  cudaErrorNoKernelImageForDevice,
  cudaErrorInvalidDeviceFunction,
  cudaErrorInvalidSymbol,
  cudaErrorUnsupportedPtxVersion,
  cudaErrorJitCompilerNotFound,
  cudaErrorStreamCaptureImplicit,
  cudaErrorStreamCaptureInvalidated,
};
enum cudaStreamCaptureMode { cudaStreamCaptureModeGlobal, cudaStreamCaptureModeRelaxed };
enum cudaStreamCaptureStatus {
  cudaStreamCaptureStatusNone,
  cudaStreamCaptureStatusActive,
  cudaStreamCaptureStatusInvalidated
};
enum cudaDeviceAttr { cudaDevAttrMultiProcessorCount };
enum : unsigned {
  cudaHostAllocPortable = 1,
  cudaHostAllocMapped = 2,
  cudaUserObjectNoDestructorSync = 1,
  cudaGraphUserObjectMove = 1
};

namespace emulator {
struct Stream;
struct Graph;
struct UserObject;
}  // namespace emulator
using cudaStream_t = emulator::Stream*;
using cudaGraph_t = emulator::Graph*;
using cudaUserObject_t = emulator::UserObject*;

const char* cudaGetErrorString(cudaError_t);
cudaError_t cudaDeviceGetAttribute(int*, cudaDeviceAttr, int device);
cudaError_t cudaDeviceSynchronize();
cudaError_t cudaHostAlloc(void**, size_t, unsigned flags);
cudaError_t cudaStreamQuery(cudaStream_t);
cudaError_t cudaStreamIsCapturing(cudaStream_t, cudaStreamCaptureStatus*);
cudaError_t cudaStreamGetCaptureInfo(cudaStream_t, cudaStreamCaptureStatus*, unsigned long long* id,
                                     cudaGraph_t*);
cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode*);
cudaError_t cudaUserObjectCreate(cudaUserObject_t*, void*, void (*destroy)(void*), unsigned,
                                 unsigned);
cudaError_t cudaGraphRetainUserObject(cudaGraph_t, cudaUserObject_t, unsigned, unsigned);

// Each device has a zeroed copy of its own.
cudaError_t find_symbol(void** address, const void* symbol, size_t bytes);
template <class T>
cudaError_t cudaGetSymbolAddress(void** address, const T& symbol) {
  return find_symbol(address, &symbol, sizeof(T));
}

struct dim3 {
  unsigned x, y, z;
  dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
};
struct alignas(16) uint4 {
  unsigned x, y, z, w;
};

extern dim3 threadIdx, blockIdx, blockDim, gridDim;

int __syncthreads_or(int);
inline void __syncthreads() { __syncthreads_or(0); }
unsigned __shfl_xor_sync(unsigned mask, unsigned value, int distance);
unsigned __shfl_down_sync(unsigned mask, unsigned value, unsigned distance);
int __any_sync(unsigned mask, int value);
unsigned atomicAdd(unsigned*, unsigned);
double atomicAdd(double*, double);
void __nanosleep(unsigned);
void __threadfence(const char* file = __builtin_FILE(), int line = __builtin_LINE());
void __threadfence_system(const char* file = __builtin_FILE(), int line = __builtin_LINE());
unsigned long long atomicAdd(unsigned long long*, unsigned long long);
unsigned long long atomicMax(unsigned long long*, unsigned long long);
unsigned long long atomicOr(unsigned long long*, unsigned long long);
inline unsigned __umulhi(unsigned a, unsigned b) { return uint64_t{a} * b >> 32; }
uint4 __ldg(const uint4*);
inline void __stwb(uint4* address, uint4 value) { *address = value; }
