// Working on a device without disturbing torch's idea of the current one.
#pragma once

#include <cuda_runtime.h>

#include "cuda/api.h"
#include "cuda/scratch.h"

namespace pg::cuda {

// Throws Unserved for a driver or card that this build cannot use, and runtime_error otherwise.
void require_success(cudaError_t status);

// Makes a device's primary context current for a scope. Restoring with cudaSetDevice instead would
// create a context on GPU 0 from every rank.
class OnDevice {
 public:
  explicit OnDevice(int device);
  ~OnDevice();
  OnDevice(const OnDevice&) = delete;

  int multiprocessors() const;
  Scratch* scratch() const;  // not thread-safe

 private:
  bool pushed_;
  int ordinal_;
};

// Permits, for a scope, the calls that a graph capture on any thread would otherwise forbid.
class RelaxedCapture {
 public:
  RelaxedCapture() { cudaThreadExchangeStreamCaptureMode(&mode_); }
  ~RelaxedCapture() { cudaThreadExchangeStreamCaptureMode(&mode_); }
  RelaxedCapture(const RelaxedCapture&) = delete;

 private:
  cudaStreamCaptureMode mode_ = cudaStreamCaptureModeRelaxed;
};

inline cudaStream_t handle_of(Stream stream) { return static_cast<cudaStream_t>(stream.handle); }

// After this, any use of a device throws instead of touching the parent's context.
void forbid_devices();

}  // namespace pg::cuda
