// The scan's entry points. NotImplemented means "not memory that the kernels can read as it is".
#include "python/scan.h"

#include "core/bounds.h"
#include "cpu/scan.h"
#include "python/reports.h"
#include "python/rules.h"

namespace pg::python {
namespace {

py::object not_implemented() { return py::reinterpret_borrow<py::object>(Py_NotImplemented); }

int64_t bytes_of(const Scan& scan) { return scan.count * format_of(scan.values.dtype).bytes; }

bool cannot_fail(const Scan& scan) { return scan.count == 0 || scan.predicate.accepts_all; }

py::object describe_on_cpu(const Scan& scan, const Subject& subject) {
  const Findings findings =
      run_on_cpu(8 * scan.count, [&](int threads) { return cpu::describe(scan, threads); });
  // Another thread may have mended the data between the two passes.
  if (findings.tally.bad == 0) return py::none();
  return to_python({{Verdict::kRejected, 0, findings}, subject});
}

py::object scan_one(PyObject* object, PyObject* rule) {
  View view;
  if (!read_view(object, view)) return not_implemented();
  const Scan scan = make_scan(view, predicate_of(rule, view.dtype));
  if (cannot_fail(scan)) return py::none();
  if constexpr (cuda::kBuilt) {
    if (view.device != kHost) {
      return launch_on(view.device, [&](cuda::Stream stream) {
        return cuda::scan(scan, stream, {Subject(0, view)});
      });
    }
  }
  const int64_t rejecting = run_on_cpu(
      bytes_of(scan), [&](int threads) { return cpu::first_rejecting(&scan, 1, threads); });
  return rejecting < 0 ? py::none() : describe_on_cpu(scan, Subject(0, view));
}

// Only CUDA needs it: on the CPU the verdict is known at once.
py::object stand_in_labels([[maybe_unused]] py::handle target, [[maybe_unused]] py::handle rule,
                           [[maybe_unused]] py::handle labels, [[maybe_unused]] py::handle poison) {
  if constexpr (cuda::kBuilt) {
    View view, copy, flag;
    if (!read_view(target.ptr(), view) || view.device == kHost || view.dtype != DType::kInt64)
      return not_implemented();
    const Scan scan = make_scan(view, predicate_of(rule.ptr(), view.dtype));
    if (cannot_fail(scan) || scan.count != view.numel() || !scan.predicate.ignore_mask)
      return not_implemented();
    const auto is_buffer = [&](py::handle tensor, View& buffer, DType dtype, int64_t count) {
      return read_view(tensor.ptr(), buffer) && buffer.device == view.device &&
             buffer.dtype == dtype && buffer.numel() == count &&
             make_operand(buffer, row_major_order(buffer)).is_flat();
    };
    if (!is_buffer(labels, copy, DType::kInt64, scan.count) ||
        !is_buffer(poison, flag, DType::kFloat32, 1))
      throw py::value_error("a buffer has the wrong dtype, size or stride");
    return launch_on(view.device, [&](cuda::Stream stream) {
      return cuda::scan(
          scan, {reinterpret_cast<int64_t*>(copy.data), reinterpret_cast<float*>(flag.data)},
          stream, {Subject(0, view)});
    });
  }
  return not_implemented();
}

// Neighbours in a list that one CPU job or one launch can test together.
struct Batch {
  std::vector<Scan> scans;
  std::vector<Subject> subjects;
  bool closed;

  int device() const { return subjects[0].device; }

  py::object run() {
    if constexpr (cuda::kBuilt) {
      if (device() != kHost) {
        return launch_on(device(), [&](cuda::Stream stream) {
          return scans.size() == 1 ? cuda::scan(scans[0], stream, std::move(subjects))
                                   : cuda::scan_finite_list(scans, stream, std::move(subjects));
        });
      }
    }
    int64_t bytes = 0;
    for (const Scan& scan : scans) bytes += bytes_of(scan);
    const int64_t first = run_on_cpu(bytes, [&](int threads) {
      return cpu::first_rejecting(scans.data(), scans.size(), threads);
    });
    return first < 0 ? py::none() : describe_on_cpu(scans[first], subjects[first]);
  }
};

// Appends to `results` as it goes, so that an interruption loses no ticket. False, with nothing
// run, if any of the tensors needs the general route.
bool scan_finite_list(const py::tuple& tensors, py::list& results) {
  if (!is_eager()) return false;
  std::vector<Batch> batches;
  int label = -1;
  for (const py::handle tensor : tensors) {
    ++label;
    if (tensor.is_none()) continue;
    View view;
    if (!is_plain_tensor(tensor.ptr()) || !read_view(tensor.ptr(), view)) return false;
    const Format format = format_of(view.dtype);
    if (!format.is_float() || view.numel() == 0) continue;
    const Scan scan = make_scan(view, finite_floats(format));
    bool alone = false;
    if constexpr (cuda::kBuilt) alone = view.device != kHost && !cuda::is_listable(scan);
    if (batches.empty() || batches.back().closed || batches.back().device() != view.device || alone)
      batches.emplace_back();
    Batch& batch = batches.back();
    batch.scans.push_back(scan);
    batch.subjects.emplace_back(label, view);
    batch.closed = alone || (view.device != kHost && batch.scans.size() == cuda::kMaxListed);
  }
  for (Batch& batch : batches) {
    if (py::object result = batch.run(); !result.is_none()) results.append(result);
  }
  return true;
}

// A small check takes less time than pybind11's dispatcher, so these use CPython's own convention.
template <Py_ssize_t kArguments, py::object (*kFunction)(PyObject* const*)>
PyObject* fast_call(PyObject*, PyObject* const* arguments, Py_ssize_t count) {
  try {
    if (count != kArguments) throw py::type_error("wrong number of arguments");
    return kFunction(arguments).release().ptr();
  } catch (py::error_already_set& error) {
    error.restore();
#ifdef __GLIBCXX__
  } catch (abi::__forced_unwind&) {  // how a daemon thread ends when it next takes the GIL
    throw;
#endif
  } catch (...) {
    py::detail::try_translate_exceptions();
  }
  return nullptr;
}

py::object is_plain(PyObject* const* arguments) {
  return py::bool_(is_eager() && is_plain_tensor(arguments[0]));
}

py::object scan(PyObject* const* arguments) { return scan_one(arguments[0], arguments[1]); }

// check_index's commonest call without the Python around it, which costs more than a small scan.
// False only means that the general route must decide.
py::object holds_labels(PyObject* const* arguments) {
  PyObject *const tensor = arguments[0], *const ignore = arguments[2];
  const auto as_integer = [](PyObject* number) -> std::optional<Integer> {
    int overflow = !PyLong_CheckExact(number);
    const long long value = overflow ? 0 : PyLong_AsLongLongAndOverflow(number, &overflow);
    return overflow ? std::nullopt : std::optional<Integer>(value);
  };
  const auto classes = as_integer(arguments[1]), ignored = as_integer(ignore);
  View view;
  if (classes.value_or(0) <= 0 || (!ignored && ignore != Py_None) || !is_exact_tensor(tensor) ||
      !read_view(tensor, view) || view.device != kHost || format_of(view.dtype).is_float() ||
      view.ndim > kMaxDims || view.numel() > 8192 || !is_eager() || !is_plain_tensor(tensor)) {
    return py::bool_(false);
  }
  const Scan scan = make_scan(view, integers_in(view.dtype, 0, *classes - 1, ignored));
  return py::bool_(cannot_fail(scan) || cpu::first_rejecting(&scan, 1, 1) < 0);
}

template <class Function>
PyCFunction as_method(Function function) {
  return reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(function));
}

PyMethodDef fast_methods[] = {
    {"is_plain", as_method(fast_call<1, is_plain>), METH_FASTCALL, nullptr},
    {"holds_labels", as_method(fast_call<3, holds_labels>), METH_FASTCALL, nullptr},
    {"scan", as_method(fast_call<2, scan>), METH_FASTCALL, nullptr},
    {},
};

}  // namespace

void bind_scan(py::module_& module) {
  if (PyModule_AddFunctions(module.ptr(), fast_methods) != 0) throw py::error_already_set();
  module.def("stand_in_labels", &stand_in_labels);
  module.def("scan_finite_list", &scan_finite_list);
}

}  // namespace pg::python
