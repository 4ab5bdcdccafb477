// Runs a head over a mask. Sums leave each warp as doubles, and a second launch adds those up in a
// fixed order. Counts are integers, so atomics may add them in any.
#include "cuda/chunks.cuh"
#include "cuda/loss.cuh"
#include "cuda/mask_tile.cuh"

namespace pg::cuda {
namespace {

constexpr int kMostSharedCounts = 64 * 64;
constexpr int kSumThreads = 256;

template <class Tile, class Real = typename Tile::Real>
__device__ __forceinline__ void add_scores(const Segmentation& problem, const Tile& tile,
                                           const Scores<Real>& scores, Totals& totals) {
  const Real limit = problem.loss.term_limit<Real>();
  PG_EACH_SLOT(k) {
    const bool is_bad = tile.label[k] == kBadLabel;
    totals.loss += scores.loss[k];
    totals.weight += scores.weight[k];
    totals.suspects |= is_bad << Segmentation::kTarget | !(magnitude(scores.loss[k]) < limit)
                                                             << Segmentation::kLogits;
    if (problem.loss.reduction == Reduction::kNone && k < tile.filled)
      write_one(problem.loss.values, tile.position[k], is_bad ? Real(NAN) : scores.loss[k]);
  }
}

template <class Tile, template <class...> class Head>
__global__ void __launch_bounds__(kMaskThreads, sizeof(typename Tile::Real) == 8 ? 3 : 4)
    score_mask(const __grid_constant__ Segmentation problem, Partials* partials, MaskPlan plan,
               double* spare) {
  using Real = typename Tile::Real;
  double* const sums = problem.sums ? spare : nullptr;
  const HeadFor<Head, typename Tile::Real> head(problem);
  Totals totals{};
  const uint32_t print = for_each_tile<Tile>(problem, plan, sums, [&](Tile& tile, int) {
    const auto scores = head.forward(tile);
    add_scores(problem, tile, scores, totals);
    PG_EACH_SLOT(k) {
      if (Tile::kResizes && problem.early_gradient && k < tile.filled)
        Norms<Real>{reinterpret_cast<Real*>(spare)}.put(problem, tile.position[k], scores.norms[k]);
    }
  });
  totals.fingerprint = print;
  store_partial(totals, partials);
}

// A block takes one class of one item.
__global__ void __launch_bounds__(kSumThreads)
    add_up_sums(const __grid_constant__ Segmentation problem, const double* sums, int shares) {
  struct Four {
    double at[kSums];
  };
  PG_NO_UNROLL
  for (int64_t task = blockIdx.x; task < int64_t{problem.items} * problem.classes;
       task += gridDim.x) {
    const int item = task / problem.classes, c = task % problem.classes;
    const auto add = [](Four sum, const Four& more) {
      PG_UNROLL
      for (int which = 0; which < kSums; ++which) sum.at[which] += more.at[which];
      return sum;
    };
    Four total{};
    for (int share = threadIdx.x; share < shares; share += kSumThreads)
      total =
          add(total,
              load<Four>(sums + ((int64_t{item} * shares + share) * problem.classes + c) * kSums));
    total = reduce_team(total, kSumThreads, add);
    if (threadIdx.x != 0) continue;
    PG_UNROLL
    for (int which = 0; which < kSums; ++which) problem.store_sum(which, item, c, total.at[which]);
  }
}

struct SharedCounts {
  unsigned at[kMostSharedCounts];
};

// Masks hold long runs of one value, so a thread counts a run before it adds to a matrix: the
// block's if that fits in shared memory, else the result.
template <class Tile>
__global__ void __launch_bounds__(kMaskThreads, 4)
    count_mask(const __grid_constant__ Segmentation problem, Partials* partials, MaskPlan plan) {
  using Real = typename Tile::Real;
  const int64_t cells = int64_t{problem.classes} * problem.classes;
  const int shared_cells = cells <= kMostSharedCounts ? cells : 0;
  unsigned* const shared = block_shared<SharedCounts>().at;
  Word* const counts = reinterpret_cast<Word*>(problem.counts);
  for (int i = threadIdx.x; i < shared_cells; i += kMaskThreads) shared[i] = 0;
  __syncthreads();  // the block's counts are zero before anyone adds to them
  int64_t cell = 0;
  unsigned run = 0;
  const auto end_run = [&] {
    if (run && shared_cells) atomicAdd(shared + cell, run);
    if (run && !shared_cells) atomicAdd(counts + cell, Word{run});
    run = 0;
  };
  Totals totals{0, 1, 0, 0};  // a count is no mean, and is never empty
  for_each_tile<Tile>(problem, plan, nullptr, [&](Tile& tile, int) {
    const Slots<Real> predicted = predict(problem, tile);
    PG_EACH_SLOT(k) {
      if (tile.label[k] == kBadLabel) totals.suspects |= 1 << Segmentation::kTarget;
      if (tile.label[k] < 0) continue;
      if (predicted[k] != predicted[k]) {
        totals.suspects |= 1 << Segmentation::kLogits;
        totals.loss = NAN;
        continue;
      }
      const int64_t next = int64_t{int(tile.label[k])} * problem.classes + int(predicted[k]);
      if (next != cell) end_run();
      cell = next;
      ++run;
    }
  });
  end_run();
  __syncthreads();  // every thread has added its last run
  for (int i = threadIdx.x; i < shared_cells; i += kMaskThreads) {
    if (shared[i]) atomicAdd(counts + i, Word{shared[i]});
  }
  store_partial(totals, partials);
}

}  // namespace

int64_t spare_doubles(const Segmentation& problem) {
  if (problem.early_gradient) return spare_doubles_of_backward(problem);
  return problem.sums ? MaskPlan::of(problem).warps(problem) * problem.classes * kSums : 0;
}

Ticket forward(const Segmentation& problem, Partials* partials, Stream stream,
               std::vector<Subject> subjects) {
  const Segmentation walked = as_walked(problem);
  const MaskPlan plan = MaskPlan::of(walked);
  double* const spare = reinterpret_cast<double*>(partials + 1);
  // Each block of counts ends with an atomic for every cell, so there are fewer of those.
  const unsigned blocks = grid_for(ceil_div(plan.warps(walked), kMaskWarps),
                                   problem.counts ? Partials::kMost / 2 : Partials::kMost);
  return submit(stream, std::move(subjects), [&](const OnDevice& device, const Receipt& receipt) {
    const auto count = [&](auto* tile) {
      launch(count_mask<std::remove_pointer_t<decltype(tile)>>, blocks, kMaskThreads, stream,
             walked, partials, plan);
    };
    if (problem.head == Head::kIds) {
      count(static_cast<InPlaceTile<AnyElement>*>(nullptr));
    } else if (problem.head == Head::kArgmax) {
      visit_tile(problem, count);
    } else {
      visit_tile(problem, [&](auto* tile) {
        using Tile = std::remove_pointer_t<decltype(tile)>;
        launch(problem.head == Head::kSoftmax ? score_mask<Tile, SoftmaxHead>
                                              : score_mask<Tile, SigmoidHead>,
               blocks, kMaskThreads, stream, problem, partials, plan, spare);
      });
    }
    if (problem.sums) {
      launch(add_up_sums, grid_for(int64_t{problem.items} * problem.classes, 1 << 16), kSumThreads,
             stream, problem, spare, plan.shares);
    }
    launch_conclusion(problem, partials, blocks, stream, device, receipt);
    if (problem.early_gradient) spread(problem, problem.early_gradient, spare, stream);
  });
}

}  // namespace pg::cuda
