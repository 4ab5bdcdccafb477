// Python's numbers -> a Predicate. A bound that the C++ type cannot hold is rounded inwards.
#include "python/rules.h"

#include "core/bounds.h"

namespace pg::python {
namespace {

namespace py = pybind11;

enum Test { kWhole, kRange, kFinite, kNoOverflow };
enum Side { kLow = 1, kHigh = -1 };  // the direction that is inwards

constexpr double kBeyondIntegers = 0x1p65;

Integer integer_bound(PyObject* number, Side side) {
  if (PyFloat_Check(number)) {
    const double value =
        std::fmax(-kBeyondIntegers, std::fmin(PyFloat_AS_DOUBLE(number), kBeyondIntegers));
    return Integer(side == kLow ? std::ceil(value) : std::floor(value));
  }
  int overflow;
  const long long value = PyLong_AsLongLongAndOverflow(number, &overflow);
  if (value == -1 && PyErr_Occurred()) throw py::error_already_set();
  if (overflow == 0) return value;
  const unsigned long long large = PyLong_AsUnsignedLongLong(number);
  if (!PyErr_Occurred()) return large;
  PyErr_Clear();
  return overflow * Integer(kBeyondIntegers);
}

double real_bound(PyObject* number, Side side) {
  double value = PyFloat_AsDouble(number);
  if (value == -1 && PyErr_Occurred()) {
    if (!PyErr_ExceptionMatches(PyExc_OverflowError)) throw py::error_already_set();
    PyErr_Clear();
    value = py::handle(number) < py::int_(0) ? -INFINITY : INFINITY;
  }
  if (PyFloat_Check(number) || std::abs(value) < 0x1p53) return value;
  const bool outside = side == kLow ? py::float_(value) < py::handle(number)
                                    : py::float_(value) > py::handle(number);
  return outside ? std::nextafter(value, double(side) * INFINITY) : value;
}

}  // namespace

Predicate predicate_of(PyObject* rule, DType dtype) {
  if (!PyTuple_Check(rule) || PyTuple_GET_SIZE(rule) < 4)
    throw py::type_error("rule must be a Rule");
  const long test = PyLong_AsLong(PyTuple_GET_ITEM(rule, 0));
  if (test < kWhole || test > kNoOverflow) throw py::value_error("unknown test");
  PyObject *low = PyTuple_GET_ITEM(rule, 1), *high = PyTuple_GET_ITEM(rule, 2),
           *ignore = PyTuple_GET_ITEM(rule, 3);
  const Format format = format_of(dtype);

  if (!format.is_float()) {
    if (test == kFinite) return integers_in(dtype, INT64_MIN, UINT64_MAX, std::nullopt);
    return integers_in(
        dtype, integer_bound(low, kLow), integer_bound(high, kHigh),
        ignore == Py_None ? std::nullopt : std::optional(integer_bound(ignore, kLow)));
  }
  if (test == kFinite) return finite_floats(format);
  if (test == kNoOverflow) return floats_not_overflowing(format, real_bound(high, kHigh));
  if (test == kRange) return floats_in(format, real_bound(low, kLow), real_bound(high, kHigh));
  const bool ignores = ignore != Py_None && real_bound(ignore, kLow) == real_bound(ignore, kHigh);
  return whole_floats_in(format, real_bound(low, kLow), real_bound(high, kHigh),
                         ignores ? std::optional(real_bound(ignore, kLow)) : std::nullopt);
}

}  // namespace pg::python
