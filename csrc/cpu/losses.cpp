// Splits a loss into tasks of a fixed size, and adds up their totals in a fixed order.
#include "cpu/losses.h"

#include <sys/mman.h>

#include <memory>
#include <numeric>

#include "cpu/isa.h"
#include "cpu/outcome.h"
#include "cpu/scan.h"
#include "cpu/strided.h"

namespace pg::cpu {
namespace {

constexpr int64_t kTaskElements = 32 << 10;

struct Tasks {
  int64_t extent, size;

  int64_t count() const { return ceil_div(extent, size); }

  template <class Work>
  void run(int threads, Work&& work) const {
    parallel_for(count(), threads, [&](int64_t task) {
      work(task, task * size, lesser(size, extent - task * size));
    });
  }

  template <class Work>
  auto sum(int threads, Work&& work) const {
    using Part = decltype(work(0, 0));
    std::vector<Part> parts(count());
    run(threads,
        [&](int64_t task, int64_t begin, int64_t size) { parts[task] = work(begin, size); });
    return std::accumulate(parts.begin(), parts.end(), Part{});
  }
};

Tasks tasks_of(const CrossEntropy& problem) {
  const int64_t size = ceil_div(kTaskElements, problem.classes);
  if (problem.logits.has_adjacent_classes()) return {problem.positions, size};
  // Planes are best read in long runs, as long as that leaves a few tasks to share out.
  const int64_t step = problem.positions >= 16384 ? 2048 : 64;
  return {problem.positions,
          ceil_div(greater(size, lesser<int64_t>(problem.positions / 8, 2048)), step) * step};
}

Tasks tasks_of(const Pointwise& problem) { return {problem.count, kTaskElements}; }

Totals add_up(const CrossEntropy& problem, Forward<CrossEntropy>* kernel, int threads) {
  return tasks_of(problem).sum(
      threads, [&](int64_t begin, int64_t count) { return kernel(problem, begin, count); });
}

// A task's part of a problem, with its transposed operands copied flat. A kernel's own tiles span
// too few rows to use the whole of each cache line.
class Uncrossed {
 public:
  Uncrossed(const Pointwise& whole, int64_t begin, int64_t count) : problem(whole) {
    for (int i = 0; i < 4; ++i) {
      Operand& operand = problem.operands[i];
      if (!operand.data || !operand.layout.is_crossed()) continue;
      const int64_t bytes = format_of(operand.dtype).bytes;
      copies_[i].reset(new char[count * bytes]);
      gather(operand, begin, count, copies_[i].get());
      operand.data = copies_[i].get();
      // Tasks start at multiples of their size, so each one's indices lead to the start of the
      // copy.
      operand.layout = {2, {kTaskElements, tasks_of(whole).count()}, {bytes, 0}};
    }
  }

  Pointwise problem;

 private:
  std::unique_ptr<char[]> copies_[4];
};

}  // namespace

Outcome forward(const CrossEntropy& problem, int threads) {
  if (problem.classes == 2) {
    const Totals totals = add_up(problem, kernels().two_classes_forward, threads);
    // Naming a bad logit takes the marks that only the general kernel saves.
    if (!(totals.suspects >> CrossEntropy::kLogits & 1) || problem.loss.allow_nonfinite)
      return finish_class_loss(problem, totals, threads);
  }
  return finish_class_loss(problem, add_up(problem, kernels().cross_entropy_forward, threads),
                           threads);
}

Outcome forward(const Pointwise& problem, int threads) {
  const auto kernel = kernels().pointwise_forward;
  const Totals totals = tasks_of(problem).sum(threads, [&](int64_t begin, int64_t count) {
    return kernel(Uncrossed(problem, begin, count).problem, begin, count);
  });
  problem.store(totals);
  const Conclusion conclusion = problem.conclude(totals);
  // An input or a target that is judged by its values alone is described as a check's tensor is.
  const int subject = conclusion.subject;
  if (conclusion.verdict != Verdict::kRejected || subject > Pointwise::kTarget ||
      problem.takes_ids || problem.valid[subject].ignore_mask)
    return outcome_of(problem, conclusion, threads);
  const Scan scan{problem.operands[subject], problem.count, problem.valid[subject],
                  problem.positions[subject], 0};
  return {Verdict::kRejected, subject, describe(scan, threads)};
}

Outcome backward(const CrossEntropy& problem, const ClassScores& gradient, int threads) {
  const auto kernel =
      problem.classes == 2 ? kernels().two_classes_backward : kernels().cross_entropy_backward;
  const uint32_t fingerprint = tasks_of(problem).sum(threads, [&](int64_t begin, int64_t count) {
    return kernel(problem, gradient, begin, count);
  });
  return outcome_of(problem, problem.conclude_backward(fingerprint), threads);
}

void backward(const Pointwise& problem, const Operand& gradient, int threads) {
  const auto kernel = kernels().pointwise_backward;
  tasks_of(problem).run(threads, [&](int64_t, int64_t begin, int64_t count) {
    kernel(Uncrossed(problem, begin, count).problem, gradient, begin, count);
  });
}

void prepare_output([[maybe_unused]] void* data, [[maybe_unused]] int64_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kHugePage = 2 << 20;
  const uintptr_t first = (uintptr_t(data) + kHugePage - 1) / kHugePage * kHugePage;
  const uintptr_t end = (uintptr_t(data) + bytes) / kHugePage * kHugePage;
  // Only advice: where it is refused, the pages are merely small.
  if (first < end) madvise(reinterpret_cast<void*>(first), end - first, MADV_HUGEPAGE);
#endif
}

}  // namespace pg::cpu
