// Splits a Segmentation into tasks that depend on the problem alone, and adds up their results in
// a fixed order.
#include <numeric>

#include "core/heads.h"
#include "cpu/isa.h"
#include "cpu/losses.h"
#include "cpu/outcome.h"

namespace pg::cpu {
namespace {

constexpr int64_t kMostPrivateCounts = 1 << 22;

// Enough to pay for a task's set-up. Below the limit, that leaves many threads a few tasks each.
int64_t task_positions(const Segmentation& problem) {
  constexpr int64_t kMost = 16 << 10, kStep = 256, kFewestElements = 128 << 10, kTasks = 64;
  const int64_t wanted =
      greater(problem.positions / kTasks, kFewestElements / problem.planes() + 1);
  return lesser(ceil_div(wanted, kStep) * kStep, kMost);
}

// Each item is cut into ranges of positions or, with a resize, into bands of cells.
class MaskTasks {
 public:
  explicit MaskTasks(const Segmentation& problem) {
    extent_ = problem.resizes ? problem.band_axis().cells() : problem.positions_per_item;
    size_ = ceil_div(task_positions(problem) * extent_, problem.positions_per_item);
    // A band stages one row more than it has cells.
    if (problem.resizes && &problem.band_axis() == &problem.height)
      size_ = greater<int64_t>(size_, 8);
    per_item_ = ceil_div(extent_, size_);
    count_ = per_item_ * problem.items;
  }

  int64_t count() const { return count_; }
  int64_t per_item() const { return per_item_; }

  MaskTask operator[](int64_t task) const {
    const int64_t first = task % per_item_ * size_;
    return {int(task / per_item_), first, lesser(first + size_, extent_)};
  }

 private:
  int64_t extent_, size_, per_item_, count_;
};

void store_sums(const Segmentation& problem, const std::vector<double>& parts, int64_t per_item) {
  const int64_t each = int64_t{problem.classes} * kSums;
  for (int item = 0; item < problem.items; ++item) {
    for (int place = 0; place < each; ++place) {
      double sum = 0;
      for (int64_t task = 0; task < per_item; ++task)
        sum += parts[(item * per_item + task) * each + place];
      problem.store_sum(place % kSums, item, place / kSums, sum);
    }
  }
}

ClassScores early_gradient_of(const Segmentation& problem) {
  const int64_t bytes = format_of(problem.real_dtype()).bytes,
                plane = problem.points_per_item * bytes;
  const Layout rows{2, {problem.points_per_item, problem.items}, {bytes, plane * problem.classes}};
  return {{static_cast<char*>(problem.early_gradient), problem.real_dtype(), rows}, plane};
}

// Calls run(task) for each. Neighbouring bands add to one row, so the even ones go before the odd.
template <class Run>
void run_into(const ClassScores& gradient, const Segmentation& problem, const MaskTasks& tasks,
              int threads, Run&& run) {
  if (!problem.resizes) return parallel_for(tasks.count(), threads, run);
  const int64_t bytes = problem.points_per_item * format_of(gradient.rows.dtype).bytes;
  parallel_for(int64_t{problem.items} * problem.classes, threads,
               [&](int64_t plane) { memset(gradient.rows.data + plane * bytes, 0, bytes); });
  for (const int parity : {0, 1}) {
    parallel_for(tasks.count(), threads, [&](int64_t task) {
      if (task % tasks.per_item() % 2 == parity) run(task);
    });
  }
}

}  // namespace

Outcome forward(const Segmentation& problem, int threads) {
  const Segmentation walked = as_walked(problem);
  const MaskTasks tasks(walked);
  const int64_t each = problem.sums ? int64_t{problem.classes} * kSums : 0;
  const int64_t cells = problem.counts ? int64_t{problem.classes} * problem.classes : 0;
  // Integers add up the same in any order, so a thread keeps one matrix for all its tasks.
  const int parts = cells > kMostPrivateCounts ? 1 : lesser<int64_t>(threads, tasks.count());
  std::vector<Totals> totals(tasks.count());
  std::vector<double> sums(tasks.count() * each);
  std::vector<int64_t> counts((parts - 1) * cells);
  const ClassScores early = early_gradient_of(problem);
  const auto run = [&](int64_t task, int64_t* matrix) {
    totals[task] = kernels().segmentation_forward(
        walked, tasks[task],
        {sums.data() + task * each, matrix, problem.early_gradient ? &early : nullptr});
  };
  if (problem.early_gradient) {
    run_into(early, problem, tasks, threads, [&](int64_t task) { run(task, nullptr); });
  } else {
    parallel_for(parts, threads, [&](int64_t part) {
      const int64_t end = tasks.count() * (part + 1) / parts;
      for (int64_t task = tasks.count() * part / parts; task < end; ++task)
        run(task, part ? counts.data() + (part - 1) * cells : problem.counts);
    });
  }
  for (size_t i = 0; i < counts.size(); ++i) problem.counts[i % cells] += counts[i];
  if (problem.sums) store_sums(problem, sums, tasks.per_item());
  return finish_class_loss(problem, std::accumulate(totals.begin(), totals.end(), Totals{}),
                           threads);
}

Outcome backward(const Segmentation& problem, const ClassScores& gradient, int threads) {
  const MaskTasks tasks(problem);
  std::vector<uint32_t> prints(tasks.count());
  run_into(gradient, problem, tasks, threads, [&](int64_t task) {
    prints[task] = kernels().segmentation_backward(problem, gradient, tasks[task]);
  });
  const uint32_t fingerprint = std::accumulate(prints.begin(), prints.end(), uint32_t{0});
  return outcome_of(problem, problem.conclude_backward(fingerprint), threads);
}

}  // namespace pg::cpu
