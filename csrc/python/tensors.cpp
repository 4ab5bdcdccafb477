#include "python/tensors.h"

#include <optional>

#include "python/exchange.h"

namespace pg::python {
namespace {

constexpr int64_t kParallelBytes = 512
                                   << 10;  // below this, waking a thread costs more than it saves

// Held for the life of the process.
struct {
  const DLPackExchangeAPI* exchange;
  PyTypeObject *tensor, *parameter;
  PyObject *is_neg, *is_meta, *get_num_threads;
  PyObject* interceptors[4];
} torch;

bool forked = false;

bool is_true(PyObject* result) {
  if (!result) throw py::error_already_set();
  const bool truth = result == Py_True || (result != Py_False && PyObject_IsTrue(result));
  Py_DECREF(result);
  return truth;
}

std::optional<DType> integer_dtype(bool is_signed, int64_t bytes) {
  const int first = int(is_signed ? DType::kInt8 : DType::kUInt8);
  for (int step = 0; step < 4; ++step) {
    if (bytes == 1 << step) return DType(first + step);
  }
  return std::nullopt;
}

std::optional<DType> dtype_of(DLDataType type) {
  if (type.lanes != 1) return std::nullopt;
  switch (type.code) {
    case kDLBool:
      return DType::kBool;
    case kDLInt:
    case kDLUInt:
      return integer_dtype(type.code == kDLInt, type.bits / 8);
    case kDLBfloat:
      return DType::kBFloat16;
    case kDLFloat:
      return type.bits == 16   ? DType::kFloat16
             : type.bits == 32 ? DType::kFloat32
                               : DType::kFloat64;
    default:
      return std::nullopt;
  }
}

std::optional<DType> dtype_of(const Py_buffer& buffer) {
  const char* code = buffer.format + std::strspn(buffer.format, "@=<^");
  if (std::strlen(code) != 1) return std::nullopt;
  if (std::strchr("bhilq", *code)) return integer_dtype(true, buffer.itemsize);
  if (std::strchr("BHILQ", *code)) return integer_dtype(false, buffer.itemsize);
  switch (*code) {
    case '?':
      return DType::kBool;
    case 'e':
      return DType::kFloat16;
    case 'f':
      return DType::kFloat32;
    case 'd':
      return DType::kFloat64;
    default:
      return std::nullopt;
  }
}

bool read_tensor(PyObject* object, View& view) {
  // Torch takes milliseconds to refuse a meta tensor, since it builds a backtrace. Asking first
  // would add a tenth to a small check, so only a program that has been refused once does.
  static bool was_refused = false;
  if (was_refused && is_exact_tensor(object) &&
      is_true(Py_TYPE(torch.is_meta)->tp_descr_get(torch.is_meta, object, nullptr)))
    return false;
  DLTensor tensor;
  if (torch.exchange->dltensor_from_py_object_no_sync(object, &tensor) != 0) {
    PyErr_Clear();
    was_refused = true;
    return false;
  }
  const auto dtype = dtype_of(tensor.dtype);
  const auto kind = tensor.device.device_type;
  const bool on_host = kind == kDLCPU || kind == kDLCUDAHost;
  if (!dtype || tensor.ndim > kMaxViewDims || !(on_host || (cuda::kBuilt && kind == kDLCUDA)))
    return false;
  const int bytes = format_of(*dtype).bytes;
  view.dtype = *dtype;
  view.device = on_host ? kHost : tensor.device.device_id;
  view.ndim = tensor.ndim;
  for (int dim = 0; dim < tensor.ndim; ++dim) {
    view.shape[dim] = tensor.shape[dim];
    view.stride[dim] = tensor.strides[dim] * bytes;
    if (view.stride[dim] < 0) return false;  // torch has none, and the CUDA kernels expect none
  }
  view.data = static_cast<char*>(tensor.data);
  if (!view.data) return view.numel() == 0;
  view.data += tensor.byte_offset;
  return on_host || uintptr_t(view.data) % bytes == 0;
}

bool read_array(PyObject* object, View& view) {
  Py_buffer buffer;
  if (PyObject_GetBuffer(object, &buffer, PyBUF_RECORDS_RO) != 0) {
    PyErr_Clear();
    return false;
  }
  const auto dtype = dtype_of(buffer);
  if (dtype) {
    view.data = static_cast<char*>(buffer.buf);
    view.dtype = *dtype;
    view.device = kHost;
    view.ndim = buffer.ndim;
    std::copy_n(buffer.shape, buffer.ndim, view.shape);
    std::copy_n(buffer.strides, buffer.ndim, view.stride);
  }
  PyBuffer_Release(&buffer);
  return dtype.has_value();
}

}  // namespace

void attach_to_torch() {
  const auto keep = [](py::object object) { return object.release().ptr(); };
  const py::module_ module = py::module_::import("torch");
  torch.exchange = exchange_api(module.attr("Tensor"));
  torch.tensor = reinterpret_cast<PyTypeObject*>(keep(module.attr("Tensor")));
  torch.parameter = reinterpret_cast<PyTypeObject*>(keep(module.attr("nn").attr("Parameter")));
  torch.is_neg = keep(module.attr("Tensor").attr("is_neg"));
  torch.is_meta = keep(module.attr("Tensor").attr("is_meta"));
  torch.get_num_threads = keep(module.attr("get_num_threads"));
  PyObject** interceptor = torch.interceptors;
  for (const char* name : {"_len_torch_dispatch_stack", "_is_torch_function_mode_enabled",
                           "_is_tracing", "_are_functorch_transforms_active"}) {
    *interceptor++ = keep(module.attr("_C").attr(name));
  }
}

bool is_eager() {
  for (PyObject* is_active : torch.interceptors) {
    if (is_true(PyObject_CallNoArgs(is_active))) return false;
  }
  return true;
}

bool is_exact_tensor(PyObject* object) {
  return Py_TYPE(object) == torch.tensor || Py_TYPE(object) == torch.parameter;
}

bool is_plain_tensor(PyObject* object) {
  return is_exact_tensor(object) &&
         !is_true(PyObject_Vectorcall(torch.is_neg, &object, 1, nullptr));
}

bool read_view(PyObject* object, View& view) {
  return PyObject_TypeCheck(object, torch.tensor) ? read_tensor(object, view)
                                                  : read_array(object, view);
}

cuda::Stream current_stream(int device) {
  void* handle = nullptr;
  if (torch.exchange->current_work_stream(kDLCUDA, device, &handle) != 0)
    throw py::error_already_set();
  return {device, handle};
}

int threads_for(int64_t bytes) {
  if (forked || bytes < kParallelBytes) return 1;
  return py::handle(torch.get_num_threads)().cast<int>();
}

// OpenMP's threads do not survive a fork, and a child that waits for them hangs.
void use_one_thread() { forked = true; }

}  // namespace pg::python
