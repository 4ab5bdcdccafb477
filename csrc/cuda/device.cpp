#include "cuda/device.h"

#include <atomic>
#include <string>

#include "cuda/driver.h"

namespace pg::cuda {
namespace {

constexpr int kMaxDevices = 128;  // torch's device index is a signed byte

struct Device {
  std::atomic<CUcontext> context;
  int multiprocessors;
  Scratch* scratch;
};

Device devices[kMaxDevices];
bool forbidden = false;

void require_driver_success(CUresult status) {
  if (status != CUDA_SUCCESS)
    throw std::runtime_error("CUDA driver error " + std::to_string(status));
}

const Device& open_device(int ordinal) {
  if (forbidden)
    throw std::runtime_error("CUDA cannot be used in a forked process: start it with 'spawn'");
  if (ordinal < 0 || ordinal >= kMaxDevices) throw Unserved("the device's number is too high");
  Device& device = devices[ordinal];
  if (!device.context) {
    require_success(
        cudaDeviceGetAttribute(&device.multiprocessors, cudaDevAttrMultiProcessorCount, ordinal));
    CUdevice handle;
    CUcontext context;
    require_driver_success(driver().init(0));
    require_driver_success(driver().get_device(&handle, ordinal));
    require_driver_success(driver().retain_primary(&context, handle));
    device.context = context;
  }
  return device;
}

}  // namespace

void require_success(cudaError_t status) {
  switch (status) {
    case cudaSuccess:
      return;
    case cudaErrorInsufficientDriver:
    case cudaErrorCallRequiresNewerDriver:
    case cudaErrorNoKernelImageForDevice:
    case cudaErrorInvalidDeviceFunction:
    case cudaErrorInvalidSymbol:
    case cudaErrorUnsupportedPtxVersion:
    case cudaErrorJitCompilerNotFound:
      throw Unserved(cudaGetErrorString(status));
    default:
      throw std::runtime_error(std::string("CUDA error: ") + cudaGetErrorString(status));
  }
}

OnDevice::OnDevice(int ordinal) : ordinal_(ordinal) {
  const Device& device = open_device(ordinal);
  CUcontext current;
  require_driver_success(driver().get_current(&current));
  pushed_ = current != device.context;
  if (pushed_) require_driver_success(driver().push(device.context));
}

OnDevice::~OnDevice() {
  CUcontext popped;
  if (pushed_) driver().pop(&popped);
}

int OnDevice::multiprocessors() const { return devices[ordinal_].multiprocessors; }

Scratch* OnDevice::scratch() const {
  Scratch*& scratch = devices[ordinal_].scratch;
  if (!scratch) scratch = find_scratch();
  return scratch;
}

std::vector<int> devices_in_use() {
  std::vector<int> ordinals;
  for (int ordinal = 0; ordinal < kMaxDevices && !forbidden; ++ordinal) {
    if (devices[ordinal].context) ordinals.push_back(ordinal);
  }
  return ordinals;
}

// A dead context is no capture, and whoever waits next will hear of it.
bool is_capturing(Stream stream) {
  std::optional<OnDevice> on;
  try {
    on.emplace(stream.device);
  } catch (const std::runtime_error&) {
    return false;
  }
  cudaStreamCaptureStatus status;
  const cudaError_t error = cudaStreamIsCapturing(handle_of(stream), &status);
  return error == cudaErrorStreamCaptureImplicit ||
         (error == cudaSuccess && status != cudaStreamCaptureStatusNone);
}

void synchronize(int device) {
  const OnDevice on(device);
  require_success(cudaDeviceSynchronize());
}

void forbid_devices() { forbidden = forbidden || !devices_in_use().empty(); }

}  // namespace pg::cuda
