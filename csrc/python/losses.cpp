// The losses' entry points. Python has diagnosed the user's mistakes; what is verified here is
// what memory safety rests on, since the registered ops can be called with anything.
#include "python/losses.h"

#include <climits>

#include "core/bounds.h"
#include "cpu/losses.h"
#include "python/reports.h"
#include "python/rules.h"

namespace pg::python {
namespace {

void require(bool condition, const char* message) {
  if (!condition) throw py::value_error(message);
}

// Reads the tensors of one call, which must share a device.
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

  char* read_buffer(py::handle tensor, DType dtype, int64_t count) {
    const View view = read(tensor);
    require(view.dtype == dtype && view.ndim == 1 && view.shape[0] == count &&
                make_operand(view, row_major_order(view)).is_flat(),
            "a buffer has the wrong dtype, size or stride");
    return view.data;
  }

  // A fresh tensor that the call is about to fill.
  void prepare(const View& view) const {
    if (device_ == kHost)
      cpu::prepare_output(view.data, view.numel() * format_of(view.dtype).bytes);
  }

  template <class Loss, class MakeSubjects>
  py::object forward(const Loss& problem, int64_t bytes, py::handle partials,
                     MakeSubjects&& make_subjects) {
    if constexpr (cuda::kBuilt) {
      if (device_ != kHost) {
        char* const buffer = read_buffer(partials, DType::kFloat64, kPartialsSize);
        return launch_on(*device_, [&](cuda::Stream stream) {
          return cuda::forward(problem, reinterpret_cast<cuda::Partials*>(buffer), stream,
                               make_subjects());
        });
      }
    }
    return result_of(
        run_on_cpu(kCost * bytes, [&](int threads) { return cpu::forward(problem, threads); }),
        make_subjects);
  }

  template <class MakeSubjects>
  py::object backward(const CrossEntropy& problem, const ClassScores& gradient, int64_t bytes,
                      MakeSubjects&& make_subjects) const {
    if constexpr (cuda::kBuilt) {
      if (device_ != kHost) {
        return launch_on(*device_, [&](cuda::Stream stream) {
          return cuda::backward(problem, gradient, stream, make_subjects());
        });
      }
    }
    return result_of(
        run_on_cpu(kCost * bytes,
                   [&](int threads) { return cpu::backward(problem, gradient, threads); }),
        make_subjects);
  }

  void backward(const BinaryCrossEntropy& problem, const Operand& gradient, int64_t bytes) const {
    if constexpr (cuda::kBuilt) {
      if (device_ != kHost) return cuda::backward(problem, gradient, current_stream(*device_));
    }
    run_on_cpu(kCost * bytes, [&](int threads) { cpu::backward(problem, gradient, threads); });
  }

  static constexpr int64_t kPartialsSize = sizeof(cuda::Partials) / sizeof(double);

 private:
  template <class MakeSubjects>
  static py::object result_of(const Outcome& outcome, MakeSubjects&& make_subjects) {
    if (outcome.verdict == Verdict::kClean) return py::none();
    return to_python({outcome, make_subjects().at(outcome.subject)});
  }

  static constexpr int kCost = 2;  // of a byte, against the scan's
  std::optional<int> device_;
};

bool same_shape(const View& a, const View& b) {
  return std::equal(a.shape, a.shape + a.ndim, b.shape, b.shape + b.ndim);
}

// A reduced loss, or its gradient, stands for every term.
LossOutput loss_output(const View& loss, const View& terms, const DimOrder& order, int reduction,
                       bool allow_nonfinite) {
  require(reduction >= 0 && reduction <= int(Reduction::kSum), "unknown reduction");
  const bool reduced = Reduction(reduction) != Reduction::kNone;
  require(reduced ? loss.ndim == 0 : same_shape(loss, terms), "the loss has the wrong shape");
  LossOutput output{make_operand(loss, reduced ? DimOrder{} : order), Reduction(reduction),
                    allow_nonfinite};
  if (reduced) output.values.layout.stride[0] = 0;
  return output;
}

int class_dim(const View& logits) { return logits.ndim > 1; }

ClassScores class_scores(const View& view) {
  const int dim = class_dim(view);
  return {make_operand(view, row_major_order(view, dim)),
          view.shape[dim] == 1 ? format_of(view.dtype).bytes : view.stride[dim]};
}

struct CrossEntropyCall : Call {
  View logits, target, loss, weights;
  CrossEntropy problem;

  CrossEntropyCall(py::handle input, py::handle labels, py::handle weight, py::handle rule,
                   double smoothing, int reduction, bool allow_nonfinite, py::handle saved,
                   py::handle output)
      : logits(read_floats(input)), target(read(labels)), loss(read_floats(output)) {
    require(
        logits.ndim == target.ndim + 1 && logits.numel() > 0 && !format_of(target.dtype).is_float(),
        "the target does not fit the logits");
    for (int dim = 0; dim < target.ndim; ++dim) {
      require(target.shape[dim] == logits.shape[dim + (dim > 0)],
              "the target does not fit the logits");
    }
    require(logits.shape[class_dim(logits)] <= INT_MAX / 2, "too many classes");
    problem.classes = logits.shape[class_dim(logits)];
    problem.positions = target.numel();
    problem.positions_per_item = target.ndim ? problem.positions / target.shape[0] : 1;
    problem.logits = class_scores(logits);
    problem.target = make_operand(target, row_major_order(target));
    problem.valid_labels = predicate_of(rule.ptr(), target.dtype);
    problem.weight =
        weight.is_none() ? nullptr : read_buffer(weight, problem.real_dtype(), problem.classes);
    weights = weight.is_none() ? loss : read(weight);
    problem.label_smoothing = smoothing;
    problem.saved =
        read_buffer(saved, problem.real_dtype(), CrossEntropy::kHeaderSize + 2 * problem.positions);
    problem.loss = loss_output(loss, target, row_major_order(target), reduction, allow_nonfinite);
  }

  int64_t bytes() const { return problem.positions * (problem.classes + 8) * 4; }

  std::vector<Subject> subjects() const {
    return {{CrossEntropy::kTarget, target, false},
            {CrossEntropy::kWeight, weights, false},
            {CrossEntropy::kLogits, logits, false},
            {CrossEntropy::kLoss, loss, false}};
  }
};

py::object cross_entropy_forward(py::handle input, py::handle target, py::handle weight,
                                 py::handle rule, double smoothing, int reduction,
                                 bool allow_nonfinite, py::handle saved, py::handle loss,
                                 py::handle partials) {
  CrossEntropyCall call(input, target, weight, rule, smoothing, reduction, allow_nonfinite, saved,
                        loss);
  call.prepare(call.loss);
  call.prepare(call.read(saved));
  return call.forward(call.problem, call.bytes(), partials, [&] { return call.subjects(); });
}

py::object cross_entropy_backward(py::handle input, py::handle target, py::handle weight,
                                  py::handle rule, double smoothing, int reduction,
                                  py::handle saved, py::handle upstream, py::handle result) {
  CrossEntropyCall call(input, target, weight, rule, smoothing, reduction, true, saved, upstream);
  const View gradient = call.read(result);
  require(same_shape(gradient, call.logits) && gradient.dtype == call.logits.dtype,
          "the gradient does not fit the logits");
  call.prepare(gradient);
  return call.backward(call.problem, class_scores(gradient), call.bytes(),
                       [&] { return call.subjects(); });
}

struct BinaryCall : Call {
  View views[4], loss;
  DimOrder order;
  BinaryCrossEntropy problem{};

  BinaryCall(const py::tuple& operands, bool from_logits, int reduction, bool allow_nonfinite,
             py::handle output)
      : loss(read_floats(output)) {
    const View& input = views[0] = read_floats(operands[0]);
    require(input.numel() > 0 && !operands[1].is_none(), "an input and a target are required");
    order = memory_order(input);
    for (int i = 0; i < 4; ++i) {
      views[i] = operands[i].is_none() ? input : read(operands[i]);
      if (operands[i].is_none()) continue;
      require(same_shape(views[i], input), "the operands must have one shape");
      problem.operands[i] = make_operand(views[i], order);
      problem.in_double |= views[i].dtype == DType::kFloat64;
    }
    problem.slack = from_logits ? target_slack(views[1].dtype) : 0;
    for (int i = 0; i < 2; ++i) {
      const Format format = format_of(views[i].dtype);
      problem.probabilities[i] = format.is_float()
                                     ? floats_in(format, -problem.slack, 1.0 + problem.slack)
                                     : integers_in(views[i].dtype, 0, 1, std::nullopt);
    }
    int64_t step[kMaxViewDims];
    problem.count = 1;
    for (int dim = input.ndim - 1; dim >= 0; problem.count *= input.shape[dim--])
      step[dim] = problem.count;
    merge_dims(input.shape, step, order, 1, problem.positions);
    problem.from_logits = from_logits;
    problem.loss = loss_output(loss, input, order, reduction, allow_nonfinite);
  }

  int64_t bytes() const { return problem.count * 8; }
};

py::object binary_forward(const py::tuple& operands, bool from_logits, int reduction,
                          bool allow_nonfinite, py::handle loss, py::handle partials) {
  BinaryCall call(operands, from_logits, reduction, allow_nonfinite, loss);
  call.prepare(call.loss);
  return call.forward(call.problem, call.bytes(), partials, [&] {
    std::vector<Subject> subjects;
    for (const View* view :
         {call.views, call.views + 1, call.views + 2, call.views + 3, call.views, &call.loss}) {
      subjects.emplace_back(subjects.size(), *view, false);
    }
    return subjects;
  });
}

void binary_backward(const py::tuple& operands, bool from_logits, int reduction,
                     py::handle upstream, py::handle result) {
  BinaryCall call(operands, from_logits, reduction, true, upstream);
  const View gradient = call.read_floats(result);
  require(same_shape(gradient, call.views[0]), "the gradient does not fit the input");
  call.prepare(gradient);
  call.backward(call.problem, make_operand(gradient, call.order), call.bytes());
}

int64_t partials_size(py::handle tensor) {
  return Call().read(tensor).device == kHost ? 0 : Call::kPartialsSize;
}

}  // namespace

void bind_losses(py::module_& module) {
  module.attr("saved_header_size") = int(CrossEntropy::kHeaderSize);
  module.def("partials_size", &partials_size);
  module.def("cross_entropy_forward", &cross_entropy_forward);
  module.def("cross_entropy_backward", &cross_entropy_backward);
  module.def("binary_cross_entropy_forward", &binary_forward);
  module.def("binary_cross_entropy_backward", &binary_backward);
}

}  // namespace pg::python
