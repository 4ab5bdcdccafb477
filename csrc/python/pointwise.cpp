// The entry points of the losses in core/terms.h.
#include <pybind11/stl.h>

#include "core/bounds.h"
#include "python/call.h"

namespace pg::python {
namespace {

int place_of_term(std::string_view name, bool takes_ids) {
  for (size_t place = 0; place < std::tuple_size_v<Terms>; ++place) {
    if (visit_term(place,
                   [&](auto term) { return term.kName == name && term.kTakesIds == takes_ids; }))
      return place;
  }
  throw py::value_error("no such term");
}

// Row-major positions in a tensor of `sizes`, which is broadcast to the walk's shape.
void lay_out_positions(const View& walked, const int64_t* sizes, const DimOrder& order,
                       Layout& positions) {
  int64_t step[kMaxViewDims], count = 1;
  for (int dim = walked.ndim - 1; dim >= 0; count *= sizes[dim--])
    step[dim] = sizes[dim] == walked.shape[dim] ? count : 0;
  merge_dims(walked.shape, step, order, 1, positions);
}

// `term` is an ops.pointwise.Term. Ids come as `target`, and again, broadcast, among the operands.
struct PointwiseCall : Call {
  View views[4], target, loss;
  DimOrder order;
  Pointwise problem{};

  PointwiseCall(const py::tuple& operands, const py::tuple& term, py::handle ids, int reduction,
                bool allow_nonfinite, py::handle counted, py::handle output)
      : loss(read_floats(output)) {
    const View& input = views[0] = read_floats(operands[0]);
    require(input.numel() > 0 && !operands[1].is_none(), "an input and a target are required");
    order = order_for(input, read(operands[1]));
    for (int i = 0; i < 4; ++i) {
      views[i] = operands[i].is_none() ? input : read(operands[i]);
      if (operands[i].is_none()) continue;
      require(same_shape(views[i], input), "the operands must have one shape");
      problem.operands[i] = make_operand(views[i], order);
      problem.in_double |= views[i].dtype == DType::kFloat64;
    }
    problem.count = input.numel();
    problem.takes_ids = !ids.is_none();
    problem.term = place_of_term(term[0].cast<std::string_view>(), problem.takes_ids);
    target = problem.takes_ids ? read(ids) : views[1];
    int64_t sizes[kMaxViewDims];
    std::copy_n(input.shape, input.ndim, sizes);
    lay_out_positions(input, sizes, order, problem.positions[0]);
    if (problem.takes_ids) {
      require(input.ndim >= 2 && problem.operands[Pointwise::kExtra].data &&
                  target.numel() * input.shape[1] == problem.count,
              "the ids do not fit the logits");
      sizes[1] = 1;
    }
    lay_out_positions(input, sizes, order, problem.positions[1]);
    set_rules(term[1].cast<std::optional<int64_t>>(), term[2].cast<double>(),
              term[3].cast<double>());
    problem.counted = reinterpret_cast<double*>(read_buffer(counted, DType::kFloat64, 1));
    require(
        visit_term(problem.term, [](auto kind) { return kind.kIgnores; }) == bool(problem.counted),
        "only a term that ignores has a count");
    problem.loss = loss_output(loss, input, order, reduction, allow_nonfinite);
  }

  int64_t bytes() const { return problem.count * 8; }

  void backward(const Operand& gradient) const {
    if constexpr (cuda::kBuilt) {
      if (device_ != kHost) return cuda::backward(problem, gradient, current_stream(*device_));
    }
    run_on_host(bytes(), [&](int threads) { cpu::backward(problem, gradient, threads); });
  }

 private:
  // The input's memory order. But a CPU task transposes a crossed operand a few rows at a time, so
  // the target's order is better where the input's rows are long and its own are not.
  DimOrder order_for(const View& input, const View& other) const {
    const DimOrder own = memory_order(input);
    if (device_ != kHost || !same_shape(input, other)) return own;
    const Layout crossed = make_operand(other, own).layout;
    if (!crossed.is_crossed() || crossed.size[0] <= 4096) return own;
    const DimOrder theirs = memory_order(other);
    return make_operand(input, theirs).layout.size[0] <= 128 ? theirs : own;
  }

  void set_rules(std::optional<int64_t> ignore_index, double first, double second) {
    const DType dtype = views[1].dtype;
    const int64_t classes = problem.takes_ids ? views[0].shape[1] : 0;
    const bool takes_logits = visit_term(problem.term, [](auto kind) { return kind.kTakesLogits; });
    const float slack = takes_logits ? target_slack(dtype) : 0;
    problem.valid[0] = soft_targets(views[0].dtype, 0, std::nullopt);
    problem.valid[1] = problem.takes_ids ? class_ids(dtype, classes, ignore_index)
                                         : soft_targets(dtype, slack, ignore_index);
    const double ignored = ignored_value(problem.valid[1], dtype);
    problem.in_double |= classes > 0x1p23 || std::abs(ignored) > 0x1p23;  // or a float would round
    problem.double_constants = {slack, ignored, {first, second, double(classes)}};
    problem.float_constants = {
        slack, float(ignored), {float(first), float(second), float(classes)}};
  }
};

py::object pointwise_forward(const py::tuple& operands, const py::tuple& term, py::handle ids,
                             int reduction, bool allow_nonfinite, py::handle counted,
                             py::handle loss, py::handle borrow) {
  PointwiseCall call(operands, term, ids, reduction, allow_nonfinite, counted, loss);
  call.prepare(call.loss);
  return call.forward(call.problem, call.bytes(), borrow, [&] {
    std::vector<Subject> subjects;
    for (const View* view :
         {call.views, &call.target, call.views + 2, call.views + 3, call.views, &call.loss}) {
      subjects.emplace_back(subjects.size(), *view, false);
    }
    return subjects;
  });
}

void pointwise_backward(const py::tuple& operands, const py::tuple& term, py::handle ids,
                        int reduction, py::handle counted, py::handle upstream, py::handle result) {
  PointwiseCall call(operands, term, ids, reduction, true, counted, upstream);
  const View gradient = call.read_floats(result);
  require(same_shape(gradient, call.views[0]), "the gradient does not fit the input");
  call.prepare(gradient);
  call.backward(make_operand(gradient, call.order));
}

}  // namespace

void bind_pointwise(py::module_& module) {
  module.def("pointwise_forward", &pointwise_forward);
  module.def("pointwise_backward", &pointwise_backward);
}

}  // namespace pg::python
