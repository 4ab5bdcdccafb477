// Devices, streams and graphs, and the controls that the tests work them with.
//
// The host learns of a kernel only by waiting for its stream. By default a kernel's effects on
// device memory happen at its launch, which keeps them in order with torch's CPU ops on the same
// tensors, and only its stores to host memory wait. With `late` the whole kernel waits.
#include <cuda_runtime.h>

#include <cstdlib>
#include <cstring>
#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "cuda/driver.h"
#include "cuda/platform.cuh"
#include "grid.h"
#include "python/exchange.h"

namespace emulator {

struct Launch {
  std::function<void()> thread_body;
  dim3 grid;
  unsigned threads;
};

struct UserObject {
  void* pointer;
  void (*destroy)(void*);
  int waits_left = 2;  // CUDA destroys it on a thread of its own, which no wait is ordered with
};

struct Graph {
  std::vector<Launch> launches;
  std::vector<std::unique_ptr<UserObject>> owned;
};

struct Stream {
  int device;
  std::deque<Launch> launches;
  std::deque<HostStore> in_flight;
  Graph* capture = nullptr;
};

namespace {

constexpr int kDevices = 2, kStreams = 4, kMultiprocessors = 2;

struct Settings {
  bool late = false;
  bool stalled = false;  // streams make no progress at all
  cudaError_t launch_error = cudaSuccess;
  std::string fault;  // sticky, as on a real device
  std::map<std::string, int64_t> calls;
};

// Only cudaDeviceSynchronize is called without the GIL.
std::recursive_mutex mutex;
Settings settings;
Stream streams[kDevices][kStreams];
std::vector<std::unique_ptr<Graph>> graphs;
std::list<UserObject> doomed;
thread_local int tensor_device = 0, stream_number = 0;
thread_local std::vector<CUcontext> contexts;
thread_local cudaStreamCaptureMode capture_mode = cudaStreamCaptureModeGlobal;

CUcontext context_of(int device) { return reinterpret_cast<CUcontext>(streams[device]); }
bool is_current(int device) { return !contexts.empty() && contexts.back() == context_of(device); }
cudaError_t status() { return settings.fault.empty() ? cudaSuccess : cudaErrorLaunchFailure; }

cudaError_t fail(const std::string& message) {
  if (settings.fault.empty()) settings.fault = message;
  return status();
}

Stream& current_stream(int device) {
  streams[device][stream_number].device = device;
  return streams[device][stream_number];
}

template <class Visitor>
void for_each_stream(Visitor&& visit) {
  for (auto& of_device : streams) {
    for (Stream& stream : of_device) visit(stream);
  }
}

bool any_capture() {
  bool found = false;
  for_each_stream([&](const Stream& stream) { found |= stream.capture != nullptr; });
  return found;
}

void run_next(Stream& stream) {
  const Launch launch = std::move(stream.launches.front());
  stream.launches.pop_front();
  if (status() != cudaSuccess) return;
  if (const std::string fault =
          run_grid(launch.thread_body, launch.grid, launch.threads, stream.in_flight);
      !fault.empty())
    fail(fault);
}

void submit(Stream& stream, const Launch& launch) {
  stream.launches.push_back(launch);
  while (!settings.late && !stream.launches.empty()) run_next(stream);
}

// Moves a stream on by one report. False once it is idle.
bool advance(Stream& stream) {
  while (stream.in_flight.empty() && !stream.launches.empty()) run_next(stream);
  for (bool pause = false; !pause && !stream.in_flight.empty(); stream.in_flight.pop_front()) {
    const HostStore& store = stream.in_flight.front();
    __atomic_store_n(store.address, store.value, __ATOMIC_RELEASE);
    pause = store.pause;
  }
  return !stream.in_flight.empty() || !stream.launches.empty();
}

void drain(Stream& stream) {
  while (advance(stream)) {
  }
}

struct Call : std::lock_guard<std::recursive_mutex> {
  explicit Call(const char* kind) : lock_guard(mutex) { ++settings.calls[kind]; }
};

}  // namespace

cudaError_t enqueue(std::function<void()> thread_body, dim3 grid, unsigned threads,
                    size_t argument_bytes, cudaStream_t stream) {
  const Call call("launch");
  if (settings.launch_error != cudaSuccess) return settings.launch_error;
  if (status() != cudaSuccess) return status();
  if (!is_current(stream->device)) return fail("a launch on the wrong device");
  if (grid.x < 1 || grid.x > INT32_MAX || grid.y < 1 || grid.y > 65535 || grid.z != 1 ||
      threads < 1 || threads > 1024 || argument_bytes > 4096) {
    return fail("a launch beyond CUDA's limits");
  }
  const Launch launch{std::move(thread_body), grid, threads};
  if (stream->capture) {
    stream->capture->launches.push_back(launch);
  } else {
    submit(*stream, launch);
  }
  return cudaSuccess;
}

}  // namespace emulator

using namespace emulator;

const char* cudaGetErrorString(cudaError_t error) {
  if (error == cudaErrorNoKernelImageForDevice)
    return "no kernel image is available for execution on the device";
  return error == cudaErrorMemoryAllocation ? "out of memory" : settings.fault.c_str();
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr, int) {
  *value = kMultiprocessors;
  return cudaSuccess;
}

cudaError_t cudaDeviceSynchronize() {
  const Call call("wait");
  if (any_capture()) return fail("a wait during a capture");
  for_each_stream([](Stream& stream) {
    if (is_current(stream.device)) drain(stream);
  });
  doomed.remove_if([](UserObject& object) {
    if (object.waits_left-- > 0) return false;
    object.destroy(object.pointer);
    return true;
  });
  return status();
}

cudaError_t find_symbol(void** address, const void* symbol, size_t bytes) {
  const Call call("allocation");
  if (any_capture() && capture_mode != cudaStreamCaptureModeRelaxed)
    return fail("an allocation during a capture");
  static std::map<std::pair<CUcontext, const void*>, std::vector<char>> copies;
  *address =
      copies.try_emplace({contexts.at(contexts.size() - 1), symbol}, bytes).first->second.data();
  return cudaSuccess;
}

cudaError_t cudaHostAlloc(void** memory, size_t bytes, unsigned) {
  const Call call("allocation");
  if (any_capture() && capture_mode != cudaStreamCaptureModeRelaxed)
    return fail("an allocation during a capture");
  *memory = memset(std::aligned_alloc(64, bytes), 0xff, bytes);
  return cudaSuccess;
}

cudaError_t cudaStreamQuery(cudaStream_t stream) {
  const Call call("wait");
  if (stream->capture) return fail("a wait during a capture");
  if (!is_current(stream->device)) return fail("a wait on the wrong device");
  if (status() != cudaSuccess) return status();
  return settings.stalled || advance(*stream) ? cudaErrorNotReady : status();
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* state,
                                     unsigned long long*, cudaGraph_t* graph) {
  *state = stream->capture ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
  if (graph) *graph = stream->capture;
  return status();
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* state) {
  return cudaStreamGetCaptureInfo(stream, state, nullptr, nullptr);
}

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  std::swap(*mode, capture_mode);
  return cudaSuccess;
}

cudaError_t cudaUserObjectCreate(cudaUserObject_t* object, void* pointer, void (*destroy)(void*),
                                 unsigned, unsigned) {
  *object = new UserObject{pointer, destroy};
  return cudaSuccess;
}

cudaError_t cudaGraphRetainUserObject(cudaGraph_t graph, cudaUserObject_t object, unsigned,
                                      unsigned) {
  graph->owned.emplace_back(object);
  return cudaSuccess;
}

const pg::cuda::Driver& pg::cuda::driver() {
  static const Driver functions{
      [](unsigned) { return CUDA_SUCCESS; },
      [](CUdevice* device, int ordinal) { return *device = ordinal, CUDA_SUCCESS; },
      [](CUcontext* context, CUdevice device) {
        return *context = context_of(device), CUDA_SUCCESS;
      },
      [](CUcontext* context) {
        return *context = contexts.empty() ? nullptr : contexts.back(), CUDA_SUCCESS;
      },
      [](CUcontext context) { return contexts.push_back(context), CUDA_SUCCESS; },
      [](CUcontext*) { return contexts.pop_back(), CUDA_SUCCESS; },
  };
  return functions;
}

// A second module in the same library.
PYBIND11_MODULE(_controls, controls) {
  namespace py = pybind11;
  controls.def("reset", [](uint64_t seed_value) {
    for_each_stream(drain);
    settings = {};
    tensor_device = stream_number = 0;
    seed(seed_value);
  });
  controls.def("set_late", [](bool late) { settings.late = late; });
  controls.def("set_stalled", [](bool stalled) { settings.stalled = stalled; });
  controls.def("use", [](int device, int stream) {
    if (device < 0 || device >= kDevices || stream < 0 || stream >= kStreams)
      throw py::value_error("no such stream");
    tensor_device = device;
    stream_number = stream;
  });
  controls.def("in_use", [] { return py::make_tuple(tensor_device, stream_number); });
  controls.def("delete_fence", &delete_fence);
  controls.def("calls", [](const std::string& kind) { return settings.calls[kind]; });
  controls.def("pushed_contexts", [] { return contexts.size(); });
  controls.def("catch_up", [] { for_each_stream(drain); });
  controls.def("crash", [](const std::string& message) { fail(message); });
  controls.def("lack_kernels", [] { settings.launch_error = cudaErrorNoKernelImageForDevice; });
  controls.def("run_out_of_memory", [](bool out) {
    settings.launch_error = out ? cudaErrorMemoryAllocation : cudaSuccess;
  });
  controls.def("begin_capture", [] {
    current_stream(tensor_device).capture = graphs.emplace_back(std::make_unique<Graph>()).get();
    return graphs.size() - 1;
  });
  controls.def("end_capture", [] { current_stream(tensor_device).capture = nullptr; });
  controls.def("replay", [](size_t graph) {
    for (const Launch& launch : graphs.at(graph)->launches)
      submit(current_stream(tensor_device), launch);
  });
  controls.def("destroy_graph", [](size_t graph) {
    for_each_stream(drain);
    for (const auto& object : graphs.at(graph)->owned) doomed.push_back(*object);
    *graphs[graph] = {};
  });
}

// Stands in for csrc/python/exchange.cpp: every tensor is said to be on the device in use.
const DLPackExchangeAPI* pg::python::exchange_api(pybind11::handle tensor_type) {
  static const DLPackExchangeAPI* real =
      pybind11::capsule(tensor_type.attr("__dlpack_c_exchange_api__"))
          .get_pointer<DLPackExchangeAPI>();
  static DLPackExchangeAPI emulated = *real;
  emulated.dltensor_from_py_object_no_sync = [](void* object, DLTensor* tensor) {
    const int error = real->dltensor_from_py_object_no_sync(object, tensor);
    if (!error && tensor->device.device_type == kDLCPU) tensor->device = {kDLCUDA, tensor_device};
    return error;
  };
  emulated.current_work_stream = [](DLDeviceType, int32_t device, void** stream) {
    *stream = &current_stream(device);
    return 0;
  };
  return &emulated;
}
