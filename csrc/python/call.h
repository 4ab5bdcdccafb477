// What the losses' entry points share. Python has diagnosed the user's mistakes; what is verified
// here is what memory safety rests on, since the registered ops can be called with anything.
#pragma once

#include "cpu/losses.h"
#include "python/reports.h"

namespace pg::python {

inline void require(bool condition, const char* message) {
  if (!condition) throw py::value_error(message);
}

// Reads the tensors of one call, which must share a device, and runs it there.
class Call {
 public:
  View read(py::handle tensor) {
    View view;
    if (!read_view(tensor.ptr(), view)) throw Unreadable();
    require(!device_ || *device_ == view.device, "the tensors of a loss must be on one device");
    device_ = view.device;
    return view;
  }

  View read_floats(py::handle tensor) {
    View view = read(tensor);
    require(format_of(view.dtype).is_float(), "a float tensor is required");
    return view;
  }

  // Null for None.
  char* read_buffer(py::handle tensor, DType dtype, int64_t count) {
    if (tensor.is_none()) return nullptr;
    const View view = read(tensor);
    require(view.dtype == dtype && view.numel() == count &&
                make_operand(view, row_major_order(view)).is_flat(),
            "a buffer has the wrong dtype, size or stride");
    return view.data;
  }

  // A fresh tensor that the call is about to fill.
  void prepare(const View& view) const {
    if (device_ == kHost)
      cpu::prepare_output(view.data, view.numel() * format_of(view.dtype).bytes);
  }

  // Device memory for the length of the call, from `borrow(doubles)`. Torch's allocator keeps it
  // from other work until what is queued on the stream has run.
  void* borrow_from(py::handle borrow, int64_t doubles) {
    borrowed_ = borrow(doubles);
    require(!borrowed_.is_none(), "no memory was lent");
    return read_buffer(borrowed_, DType::kFloat64, doubles);
  }

  template <class Job>
  static auto run_on_host(int64_t bytes, Job&& job) {
    constexpr int kCost = 2;  // of a byte, against the scan's
    return run_on_cpu(kCost * bytes, job);
  }

  // on_cpu(threads) gives an Outcome. on_cuda() does what needs Python, and gives a function that
  // takes a stream and the subjects, and launches.
  template <class OnCpu, class OnCuda, class MakeSubjects>
  py::object run(int64_t bytes, OnCpu&& on_cpu, [[maybe_unused]] OnCuda&& on_cuda,
                 MakeSubjects&& make_subjects) {
    if constexpr (cuda::kBuilt) {
      if (device_ != kHost) {
        const auto launch = on_cuda(*this);
        return launch_on(*device_,
                         [&](cuda::Stream stream) { return launch(stream, make_subjects()); });
      }
    }
    const Outcome outcome = run_on_host(bytes, on_cpu);
    if (outcome.verdict == Verdict::kClean) return py::none();
    return to_python({outcome, make_subjects().at(outcome.subject)});
  }

  template <class Loss, class MakeSubjects>
  py::object forward(const Loss& problem, int64_t bytes, py::handle borrow,
                     MakeSubjects&& make_subjects) {
    return run(
        bytes, [&](int threads) { return cpu::forward(problem, threads); },
        [&](auto& call) {
          int64_t doubles = sizeof(cuda::Partials) / sizeof(double);
          if constexpr (std::is_same_v<Loss, Segmentation>) doubles += cuda::spare_doubles(problem);
          auto* const partials = static_cast<cuda::Partials*>(call.borrow_from(borrow, doubles));
          return [&problem, partials](cuda::Stream stream, auto subjects) {
            return cuda::forward(problem, partials, stream, std::move(subjects));
          };
        },
        make_subjects);
  }

 protected:
  std::optional<int> device_;

 private:
  py::object borrowed_;
};

inline bool same_shape(const View& a, const View& b) {
  return std::equal(a.shape, a.shape + a.ndim, b.shape, b.shape + b.ndim);
}

// A reduced loss, or its gradient, stands for every term.
inline LossOutput loss_output(const View& loss, const View& terms, const DimOrder& order,
                              int reduction, bool allow_nonfinite) {
  require(reduction >= 0 && reduction <= int(Reduction::kSum), "unknown reduction");
  const bool reduced = Reduction(reduction) != Reduction::kNone;
  require(reduced ? loss.ndim == 0 : same_shape(loss, terms), "the loss has the wrong shape");
  LossOutput output{make_operand(loss, reduced ? DimOrder{} : order), Reduction(reduction),
                    allow_nonfinite};
  if (reduced) output.values.layout.stride[0] = 0;
  return output;
}

// The value that a predicate ignores, or NaN.
inline double ignored_value(const Predicate& predicate, DType dtype) {
  if (!predicate.ignore_mask) return NAN;
  return load_real<double>(reinterpret_cast<const char*>(&predicate.ignore_bits), dtype);
}

void bind_class_losses(py::module_& module);
void bind_pointwise(py::module_& module);

}  // namespace pg::python
