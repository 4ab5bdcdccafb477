#include "python/reports.h"

#include <pybind11/stl.h>

#include <chrono>
#include <thread>

namespace pg::python {
namespace {

py::object to_number(uint64_t bits, DType dtype) {
  const Format format = format_of(dtype);
  if (format.is_float())
    return py::float_(load_real<double>(reinterpret_cast<char*>(&bits), dtype));
  return format.is_signed ? py::int_(sort_key(bits, format)) : py::int_(bits);
}

py::tuple to_tuple(const Subject::Coordinates& coordinates) {
  return py::tuple(py::cast(coordinates));
}

}  // namespace

py::dict to_python(const Failure& failure) {
  using namespace py::literals;
  const Subject& subject = failure.subject;
  const Findings& findings = failure.outcome.findings;
  const Tally<int64_t>& tally = findings.tally;
  const int64_t copies = subject.copies();
  const auto value_of = [&](int64_t key) {
    return to_number(bits_of_key(key, format_of(subject.dtype)), subject.dtype);
  };
  const auto end_of = [&](const Extent<int64_t>& extent, int64_t key) {
    return extent.is_empty() ? py::none() : value_of(key);
  };
  py::list positions, values, distinct, seen;
  for (const auto& [coordinates, bits] : subject.first_offenders(findings)) {
    positions.append(to_tuple(coordinates));
    values.append(to_number(bits, subject.dtype));
  }
  for (int i = 0; i < lesser(findings.distinct_count, kMaxDistinct); ++i)
    distinct.append(value_of(findings.distinct[i]));
  for (int value = 0; value < 256; ++value) {
    if (findings.seen[value / 64] >> value % 64 & 1) seen.append(value);
  }
  return py::dict(
      "verdict"_a = int(failure.outcome.verdict), "subject"_a = subject.label,
      "shape"_a = to_tuple(subject.shape), "dtype"_a = kDTypeNames[int(subject.dtype)],
      "device"_a = subject.device == kHost ? "cpu" : "cuda:" + std::to_string(subject.device),
      "count"_a = tally.bad * copies, "ignored"_a = tally.ignored * copies,
      "nan"_a = tally.nan * copies, "positive_inf"_a = tally.positive_inf * copies,
      "negative_inf"_a = tally.negative_inf * copies, "fractional"_a = tally.fractional * copies,
      "lowest"_a = end_of(tally.values, tally.values.lowest),
      "highest"_a = end_of(tally.values, tally.values.highest),
      "lowest_valid"_a = end_of(tally.valid_values, tally.valid_values.lowest),
      "highest_valid"_a = end_of(tally.valid_values, tally.valid_values.highest),
      "positions"_a = positions, "values"_a = values,
      "last_position"_a =
          tally.bad ? py::object(to_tuple(subject.coordinates(findings.last_position, copies - 1)))
                    : py::none(),
      "distinct"_a = distinct, "more_distinct"_a = findings.distinct_count > kMaxDistinct,
      "seen"_a = py::frozenset(seen));
}

void wait_for(cuda::Ticket ticket) {
  using namespace std::chrono;
  const auto start = steady_clock::now();
  while (!cuda::has_arrived(ticket)) {
    cuda::require_progress(ticket);
    if (PyErr_CheckSignals() != 0) throw py::error_already_set();
    if (cuda::has_arrived(ticket)) return;
    // Spins as CUDA's own waits do, since a sleep would idle the GPU; a long wait can afford one.
    py::gil_scoped_release release;
    const auto now = steady_clock::now();
    const bool long_wait = now - start > milliseconds(50);
    const auto until = now + lesser<nanoseconds>(now - start + microseconds(10), milliseconds(5));
    while (!cuda::has_arrived(ticket) && steady_clock::now() < until) {
      if (long_wait) std::this_thread::sleep_for(microseconds(50));
    }
  }
}

void bind_reports(py::module_& module) {
  module.def("has_arrived", &cuda::has_arrived);
  module.def("take", [](cuda::Ticket ticket) -> py::object {
    wait_for(ticket);
    const auto failure = cuda::take(ticket);
    return failure ? py::object(to_python(*failure)) : py::none();
  });
  module.def("is_capturing", [] {
    const auto devices = cuda::devices_in_use();
    return std::any_of(devices.begin(), devices.end(),
                       [](int device) { return cuda::is_capturing(current_stream(device)); });
  });
  module.def("wait_for_replays", [] {
    for (const int device : cuda::devices_with_graphs()) {
      py::gil_scoped_release release;
      cuda::synchronize(device);
    }
  });
  module.def("take_replayed", [] {
    py::list result;
    for (const cuda::Replayed& replayed : cuda::take_replayed()) {
      result.append(py::make_tuple(
          replayed.ticket, replayed.first ? py::object(to_python(*replayed.first)) : py::none(),
          replayed.failed_replays, replayed.graph_is_gone));
    }
    return result;
  });
}

}  // namespace pg::python
