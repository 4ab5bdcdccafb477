// The entry points of the calls that have a class dimension.
#include <climits>

#include "core/bounds.h"
#include "core/terms.h"
#include "python/call.h"
#include "python/rules.h"

namespace pg::python {
namespace {

int class_dim(const View& logits) { return logits.ndim > 1; }

ClassScores class_scores(const View& view) {
  const int dim = class_dim(view);
  return {make_operand(view, row_major_order(view, dim)),
          view.shape[dim] == 1 ? format_of(view.dtype).bytes : view.stride[dim]};
}

View without_class_dim(View view) {
  std::copy(view.shape + 2, view.shape + view.ndim, view.shape + 1);
  std::copy(view.stride + 2, view.stride + view.ndim, view.stride + 1);
  --view.ndim;
  return view;
}

struct ClassCall : Call {
  View logits, target, loss, weights;

  ClassCall(py::handle input, py::handle labels, py::handle output)
      : logits(read(input)), target(read(labels)), loss(read_floats(output)), weights(loss) {
    require(logits.ndim > 0 && logits.numel() > 0 && target.numel() > 0, "a tensor is empty");
  }

  // `problem` has its positions and its classes. `places` has the shape of one class.
  void fill(CrossEntropy& problem, const View& places, py::handle weight, double smoothing,
            int reduction, bool allow_nonfinite, py::handle saved, int64_t saved_per_position) {
    problem.positions = places.numel();
    problem.positions_per_item = places.ndim ? problem.positions / places.shape[0] : 1;
    problem.logits = class_scores(logits);
    problem.target = make_operand(places, row_major_order(places));
    problem.weight = read_buffer(weight, problem.real_dtype(), problem.classes);
    if (problem.weight) weights = read(weight);
    problem.label_smoothing = smoothing;
    problem.saved = read_buffer(saved, problem.real_dtype(),
                                CrossEntropy::kHeaderSize + saved_per_position * problem.positions);
    require(problem.saved, "a buffer is missing");
    problem.loss = loss_output(loss, places, row_major_order(places), reduction, allow_nonfinite);
  }

  static int64_t bytes(const CrossEntropy& problem) {
    return problem.positions * (problem.classes + 8) * 4;
  }

  std::vector<Subject> subjects() const {
    return {{CrossEntropy::kTarget, target, false},
            {CrossEntropy::kWeight, weights, false},
            {CrossEntropy::kLogits, logits, false},
            {CrossEntropy::kLoss, loss, false}};
  }
};

struct CrossEntropyCall : ClassCall {
  CrossEntropy problem;

  CrossEntropyCall(py::handle input, py::handle labels, py::handle weight, py::handle rule,
                   double smoothing, int reduction, bool allow_nonfinite, py::handle saved,
                   py::handle output)
      : ClassCall(input, labels, output) {
    require(logits.ndim == target.ndim + 1 && format_of(logits.dtype).is_float() &&
                !format_of(target.dtype).is_float(),
            "the target does not fit the logits");
    for (int dim = 0; dim < target.ndim; ++dim) {
      require(target.shape[dim] == logits.shape[dim + (dim > 0)],
              "the target does not fit the logits");
    }
    require(logits.shape[class_dim(logits)] <= INT_MAX / 2, "too many classes");
    problem.classes = logits.shape[class_dim(logits)];
    problem.valid_labels = predicate_of(rule.ptr(), target.dtype);
    fill(problem, target, weight, smoothing, reduction, allow_nonfinite, saved, 2);
  }

  // The target's dimension along which transposed logits on the CPU are adjacent, plus 1; else 0.
  int32_t best_turn() const {
    if (device_ != kHost || problem.logits.has_adjacent_classes() ||
        problem.logits.has_adjacent_positions())
      return 0;
    for (int dim = 0; dim < target.ndim; ++dim) {
      if (logits.stride[dim + (dim > 0)] == format_of(logits.dtype).bytes &&
          target.shape[dim] >= 16)
        return dim + 1;
    }
    return 0;
  }

  // The backward pass must number positions as the forward pass did, whatever its own strides.
  int32_t saved_turn() const {
    if (device_ != kHost) return 0;
    const double turn =
        load_float<double>(problem.saved_at(CrossEntropy::kTurn), problem.real_dtype());
    require(turn > -0.5 && turn < target.ndim + 0.5, "the saved values are not the forward pass's");
    return turn + 0.5;
  }

  // `scores` are the logits or their gradient.
  ClassScores turned(const View& scores, int32_t turn) const {
    ClassScores result = class_scores(scores);
    if (turn) result.rows = turned_operand(without_class_dim(scores), turn);
    return result;
  }

  CrossEntropy turned(int32_t turn) const {
    CrossEntropy result = problem;
    if (!turn) return result;
    result.logits = turned(logits, turn);
    result.target = turned_operand(target, turn);
    if (problem.loss.reduction == Reduction::kNone) result.loss.values = turned_operand(loss, turn);
    return result;
  }

 private:
  // Row-major, but with one dimension made the innermost.
  static Operand turned_operand(const View& view, int32_t turn) {
    DimOrder order = row_major_order(view);
    int* const innermost = order.dim + (view.ndim - turn);
    std::rotate(order.dim, innermost, innermost + 1);
    return make_operand(view, order);
  }
};

py::object cross_entropy_forward(py::handle input, py::handle target, py::handle weight,
                                 py::handle rule, double smoothing, int reduction,
                                 bool allow_nonfinite, py::handle saved, py::handle loss,
                                 py::handle borrow) {
  CrossEntropyCall call(input, target, weight, rule, smoothing, reduction, allow_nonfinite, saved,
                        loss);
  call.prepare(call.loss);
  if (call.problem.classes != 2) call.prepare(call.read(saved));
  if (const int32_t turn = call.best_turn()) {
    const CrossEntropy turned = call.turned(turn);
    const Outcome outcome = call.run_on_host(
        call.bytes(turned), [&](int threads) { return cpu::forward(turned, threads); });
    // As a number and not as bits, since a hook may round what is saved.
    store_real(turned.saved_at(CrossEntropy::kTurn), turned.real_dtype(), turn);
    // Anything else is found again below, where positions have their row-major numbers.
    if (outcome.verdict == Verdict::kClean) return py::none();
  }
  return call.forward(call.problem, call.bytes(call.problem), borrow,
                      [&] { return call.subjects(); });
}

py::object cross_entropy_backward(py::handle input, py::handle target, py::handle weight,
                                  py::handle rule, double smoothing, int reduction,
                                  py::handle saved, py::handle upstream, py::handle result) {
  CrossEntropyCall call(input, target, weight, rule, smoothing, reduction, true, saved, upstream);
  const View view = call.read(result);
  require(same_shape(view, call.logits) && view.dtype == call.logits.dtype,
          "the gradient does not fit the logits");
  call.prepare(view);
  const int32_t turn = call.saved_turn();
  call.problem = call.turned(turn);
  const ClassScores gradient = call.turned(view, turn);
  return call.run(
      call.bytes(call.problem),
      [&](int threads) { return cpu::backward(call.problem, gradient, threads); },
      [&](auto&) {
        return [&](cuda::Stream stream, auto subjects) {
          return cuda::backward(call.problem, gradient, stream, std::move(subjects));
        };
      },
      [&] { return call.subjects(); });
}

// The fields of ops.fused_segmentation.Scoring.
struct Scoring {
  int head, classes;
  std::optional<int64_t> ignore_index;
  bool is_dense, align_corners, wants_loss, squares_target;
  double smoothing;
  int reduction;
  bool allow_nonfinite;

  explicit Scoring(const py::tuple& fields)
      : head(fields[0].cast<int>()),
        classes(fields[1].cast<int>()),
        ignore_index(fields[2].is_none() ? std::nullopt : std::optional(fields[2].cast<int64_t>())),
        is_dense(fields[3].cast<bool>()),
        align_corners(fields[4].cast<bool>()),
        wants_loss(fields[5].cast<bool>()),
        squares_target(fields[6].cast<bool>()),
        smoothing(fields[7].cast<double>()),
        reduction(fields[8].cast<int>()),
        allow_nonfinite(fields[9].cast<bool>()) {}
};

// The target is (N, ...) or (N, 1, ...), or (N, C, ...) if dense. Ids to count may be either too.
struct SegmentationCall : ClassCall {
  Segmentation problem{};

  SegmentationCall(py::handle input, py::handle labels, py::handle weight, const Scoring& scoring,
                   py::handle saved, py::handle output, py::handle sums, py::handle counts)
      : ClassCall(input, labels, output), input_(logits) {
    require(scoring.head >= 0 && scoring.head <= int(Head::kIds), "unknown head");
    problem.head = Head(scoring.head);
    problem.classes = scoring.classes;
    require(problem.classes > 0 && problem.classes <= Segmentation::kMostClasses,
            "too many classes");
    require(problem.head == Head::kIds || format_of(logits.dtype).is_float(), "logits are floats");
    if (problem.head == Head::kIds &&
        (logits.ndim == 1 || logits.shape[1] != 1 || logits.ndim < target.ndim))
      add_class_dim(logits);
    problem.is_dense = scoring.is_dense;
    const bool has_class_dim = target.ndim == logits.ndim;
    require(logits.ndim >= 2 && logits.shape[1] == problem.planes() && logits.shape[0] <= INT_MAX &&
                (has_class_dim ? target.shape[1] == (problem.is_dense ? problem.classes : 1)
                               : target.ndim == logits.ndim - 1 &&
                                     (!problem.is_dense || problem.classes == 1)) &&
                target.shape[0] == logits.shape[0] &&
                (!problem.is_dense || problem.head == Head::kSigmoid),
            "the target does not fit the logits");
    const View places = has_class_dim ? without_class_dim(target) : target;
    problem.target_class_stride = problem.is_dense && has_class_dim ? target.stride[1] : 0;
    fill(problem, places, weight, scoring.smoothing, scoring.reduction, scoring.allow_nonfinite,
         saved, 0);
    lay_out(without_class_dim(logits), places, scoring.align_corners);
    set_rules(scoring.ignore_index);
    problem.wants_loss = scoring.wants_loss;
    problem.squares_target = scoring.squares_target;
    const int64_t classes = problem.classes;
    problem.sums = read_buffer(sums, problem.real_dtype(), kSums * classes * problem.items);
    problem.counts =
        reinterpret_cast<int64_t*>(read_buffer(counts, DType::kInt64, classes * classes));
    const bool counts_classes = problem.head >= Head::kArgmax;
    require(counts_classes ? problem.counts && !problem.sums && !problem.weight &&
                                 problem.loss.reduction == Reduction::kSum
                           : !problem.counts,
            "the results do not fit the head");
    logits = input_;  // reports show it as it was given
  }

 private:
  static void add_class_dim(View& view) {
    require(view.ndim < kMaxViewDims, "too many dimensions");
    std::copy_backward(view.shape + 1, view.shape + view.ndim, view.shape + view.ndim + 1);
    std::copy_backward(view.stride + 1, view.stride + view.ndim, view.stride + view.ndim + 1);
    view.shape[1] = 1;
    ++view.ndim;
  }

  void lay_out(const View& points, const View& places, bool align_corners) {
    problem.items = points.shape[0];
    problem.points_per_item = points.numel() / problem.items;
    problem.resizes = !same_shape(points, places);
    if (!problem.resizes) return;
    constexpr int64_t kLongest = 1 << 24;
    require(points.ndim <= 4 && problem.head != Head::kIds, "this cannot be resized");
    Axis* const axes[] = {&problem.depth, &problem.height, &problem.width};
    problem.point_stride[0] = points.stride[0];
    for (int axis = 0; axis < 3; ++axis) {
      const int dim = points.ndim - 3 + axis;
      const int64_t from = dim > 0 ? points.shape[dim] : 1, to = dim > 0 ? places.shape[dim] : 1;
      require(from <= kLongest && to <= kLongest, "a resized dimension is longer than 2^24");
      *axes[axis] = Axis::between(from, to, align_corners);
      problem.point_stride[axis + 1] = dim > 0 ? points.stride[dim] : 0;
    }
    require(int64_t{problem.depth.outputs} * problem.height.outputs <= INT_MAX / 2,
            "too many rows");
  }

  void set_rules(std::optional<int64_t> ignore_index) {
    problem.slack = problem.is_dense ? target_slack(target.dtype) : 0;
    problem.valid_labels = problem.is_dense
                               ? soft_targets(target.dtype, problem.slack, ignore_index)
                               : class_ids(target.dtype, problem.classes, ignore_index);
    problem.ignored_value = ignored_value(problem.valid_labels, target.dtype);
    const Format format = format_of(logits.dtype);
    // Only a NaN can spoil an argmax, though a resize makes one of an Inf.
    problem.valid_inputs =
        problem.head == Head::kIds ? class_ids(logits.dtype, problem.classes, std::nullopt)
        : problem.head == Head::kArgmax && !problem.resizes ? floats_in(format, -INFINITY, INFINITY)
                                                            : finite_floats(format);
  }

  View input_;
};

py::object segmentation_forward(py::handle input, py::handle target, py::handle weight,
                                const py::tuple& scoring, py::handle saved, py::handle loss,
                                py::handle sums, py::handle counts, py::handle early_gradient,
                                py::handle borrow) {
  SegmentationCall call(input, target, weight, Scoring(scoring), saved, loss, sums, counts);
  if (!early_gradient.is_none()) {
    Segmentation& problem = call.problem;
    require(problem.resizes && problem.head == Head::kSoftmax && !problem.sums &&
                problem.loss.reduction != Reduction::kNone,
            "only a resized, reduced cross entropy has an early gradient");
    problem.early_gradient =
        call.read_buffer(early_gradient, problem.real_dtype(), call.logits.numel());
    call.prepare(call.read(early_gradient));
  }
  call.prepare(call.loss);
  return call.forward(call.problem, call.bytes(call.problem), borrow,
                      [&] { return call.subjects(); });
}

py::object segmentation_backward(py::handle input, py::handle target, py::handle weight,
                                 const py::tuple& scoring, py::handle saved, py::handle upstream,
                                 py::handle of_sums, py::handle result, py::handle borrow) {
  SegmentationCall call(input, target, weight, Scoring(scoring), saved, upstream, of_sums,
                        py::none());
  const Segmentation& problem = call.problem;
  const View view = call.read(result);
  require(
      same_shape(view, call.logits) &&
          (problem.resizes ? call.read_buffer(result, problem.real_dtype(), view.numel()) != nullptr
                           : view.dtype == call.logits.dtype),
      "the gradient does not fit the logits");
  call.prepare(view);
  const ClassScores gradient = class_scores(view);
  return call.run(
      call.bytes(problem), [&](int threads) { return cpu::backward(problem, gradient, threads); },
      [&](auto& self) {
        const int64_t doubles = cuda::spare_doubles_of_backward(problem);
        void* const spare = doubles ? self.borrow_from(borrow, doubles) : nullptr;
        return [&problem, &gradient, spare](cuda::Stream stream, auto subjects) {
          return cuda::backward(problem, gradient, spare, stream, std::move(subjects));
        };
      },
      [&] { return call.subjects(); });
}

}  // namespace

void bind_class_losses(py::module_& module) {
  module.attr("saved_header_size") = int(CrossEntropy::kHeaderSize);
  module.def("prepare_output", [](py::handle tensor) {
    Call call;
    call.prepare(call.read(tensor));
  });
  module.def("cross_entropy_forward", &cross_entropy_forward);
  module.def("cross_entropy_backward", &cross_entropy_backward);
  module.def("segmentation_forward", &segmentation_forward);
  module.def("segmentation_backward", &segmentation_backward);
}

}  // namespace pg::python
