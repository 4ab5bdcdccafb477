// In place, one launch finds each position's norm and writes its gradient.
//
// With a resize the first launch only leaves the norms. In the second a lane takes one column of
// cells, for a few classes, and walks down a band of rows. A point's gradient is the sum of its
// cells' shares in a fixed order, with no atomics, at the price of one more cell on each side.
#include "cuda/mask_tile.cuh"
#include "cuda/verify.cuh"

namespace pg::cuda {
namespace {

constexpr int kMostBandRows = 8;
constexpr int kEnoughWarps = 2048;   // to fill a large card
constexpr int kColumns = kWarp - 1;  // points; they lie between a warp's cells

template <class Real>
__device__ __noinline__ Real read_upstream(const Segmentation& problem, int64_t position) {
  return problem.upstream_at<Real>(position);
}

template <class Tile, template <class...> class Head>
__global__ void __launch_bounds__(kMaskThreads, sizeof(typename Tile::Real) == 8 ? 3 : 4)
    unscore_mask(const __grid_constant__ Segmentation problem,
                 const __grid_constant__ ClassScores gradient, MaskPlan plan,
                 Norms<typename Tile::Real> norms, const __grid_constant__ Receipt receipt) {
  using Real = typename Tile::Real;
  HeadFor<Head, Real> head(problem);
  head.set_total_weight(problem.total_weight<Real>());
  const Real shared_upstream = problem.upstream_at<Real>(0);
  const uint32_t print = for_each_tile<Tile>(problem, plan, nullptr, [&](Tile& tile, int item) {
    if constexpr (!Tile::kResizes) {
      Slots<Real> upstream;
      PG_EACH_SLOT(k) {
        upstream[k] = problem.loss.reduction == Reduction::kNone
                          ? read_upstream<Real>(problem, tile.position[k])
                          : shared_upstream;
      }
      tile.aim_at(gradient);
      write_gradient(problem, head, tile, item, upstream);
    } else if constexpr (HeadFor<Head, Real>::kHasNorm) {
      const Slots<Norm<Real>> found = head.norms(tile, item);
      PG_EACH_SLOT(k) {
        if (k < tile.filled) norms.put(problem, tile.position[k], found[k]);
      }
    } else {  // only for the fingerprint
      for (int c = 0; c < problem.classes; ++c) tile.template logits<true>(c);
    }
  });
  hand_in_print(problem, print, receipt);
}

// A warp's task, of which the columns vary fastest.
struct Spreading {
  int columns, band_rows, bands, groups;

  PG_INLINE int64_t tasks(const Segmentation& problem) const {
    return int64_t{problem.items} * groups * problem.depth.points * bands * columns;
  }
};

template <class T>
inline constexpr int kSpreadClasses = sizeof(T) == 8 ? 4 : 8;

template <class T, template <class...> class Head>
class Spreader {
  using Real = RealOf<T>;
  using Ends = typename CellOfRow<T>::Ends;
  static constexpr int kClasses = kSpreadClasses<T>;

 public:
  __device__ __forceinline__ Spreader(const Segmentation& problem, Norms<Real> norms, int item,
                                      int first_class, int cell)
      : problem_(problem),
        head_(problem),
        norms_(norms),
        item_(item),
        first_class_(first_class),
        classes_(lesser(problem.classes - first_class, kClasses)),
        cell_(cell),
        first_(problem.width.first_output(cell)),
        end_(problem.width.first_output(cell + 1)),
        shared_upstream_(problem.early_gradient ? 1 : problem.upstream_at<Real>(0)) {
    head_.set_total_weight(problem.total_weight<Real>());
    PG_UNROLL
    for (int i = 0; i < kClasses; ++i)
      of_class_[i] = ClassState<Real>::of(problem, item, first_class + lesser(i, classes_ - 1));
  }

  // Every lane calls it. The gradient of the point after this lane's cell, from one output row.
  __device__ __forceinline__ void of_row(int z, int y, Real (&result)[kClasses]) const {
    const CellOfRow<T> cell(problem_, item_, z, y, cell_);
    Ends logits[kClasses], shares[kClasses] = {};
    PG_UNROLL
    for (int i = 0; i < kClasses; ++i)
      logits[i] = cell.ends(first_class_ + lesser(i, classes_ - 1), [](Real, int) {});
    const int64_t start = item_ * problem_.positions_per_item +
                          (int64_t{z} * problem_.height.outputs + y) * problem_.width.outputs;
    const char* const targets = problem_.target.at(start);
    PG_NO_UNROLL
    for (int x = first_; x < end_; ++x) {
      const char* const target = targets + x * problem_.target.layout.stride[0];
      const PositionState<Real> state = state_at(start + x, target);
      const Real weight = problem_.width.weight<Real>(cell_, x);
      PG_UNROLL
      for (int i = 0; i < kClasses; ++i) {
        const Real gradient =
            head_.gradient(state, of_class_[i], logits[i].at(weight), dense_at(target, i));
        shares[i].before += (1 - weight) * gradient;
        shares[i].after += weight * gradient;
      }
    }
    PG_UNROLL
    for (int i = 0; i < kClasses; ++i) result[i] = shares[i].after + shuffle_down(shares[i].before);
  }

 private:
  __device__ __forceinline__ PositionState<Real> state_at(int64_t position,
                                                          const char* target) const {
    Norm<Real> norm{};
    if constexpr (HeadFor<Head, Real>::kHasNorm) norm = norms_.get(problem_, position);
    const int label = problem_.is_dense ? 0 : problem_.label_from(target);
    const bool is_reduced = problem_.loss.reduction != Reduction::kNone;
    return {Real(label), problem_.weight_of<Real>(greater(label, 0)),
            is_reduced ? shared_upstream_ : read_upstream<Real>(problem_, position), norm};
  }

  __device__ __forceinline__ Real dense_at(const char* target, int i) const {
    if (HeadFor<Head, Real>::kHasNorm || !problem_.is_dense) return 0;
    return load_real<Real>(
        target + (first_class_ + lesser(i, classes_ - 1)) * problem_.target_class_stride,
        problem_.target.dtype);
  }

  const Segmentation& problem_;
  HeadFor<Head, Real> head_;
  Norms<Real> norms_;
  int item_, first_class_, classes_, cell_, first_, end_;
  Real shared_upstream_;
  ClassState<Real> of_class_[kClasses];
};

// The gradient is contiguous Reals.
template <class T, template <class...> class Head>
__global__ void __launch_bounds__(kMaskThreads, 3)
    spread_gradient(const __grid_constant__ Segmentation problem, RealOf<T>* gradient,
                    Spreading spreading, Norms<RealOf<T>> norms) {
  using Real = RealOf<T>;
  constexpr int kClasses = kSpreadClasses<T>;
  const Axis &depth = problem.depth, &height = problem.height, &width = problem.width;
  const int lane = threadIdx.x % kWarp;
  PG_NO_UNROLL
  for (int64_t task = int64_t{blockIdx.x} * kMaskWarps + threadIdx.x / kWarp;
       task < spreading.tasks(problem); task += int64_t{gridDim.x} * kMaskWarps) {
    int64_t rest = task;
    const auto take = [&](int count) {
      const int64_t whole = rest;
      rest = divide_nonnegative(whole, count);
      return int(whole - rest * count);
    };
    const int x = take(spreading.columns) * kColumns + lane;
    const int first_y = take(spreading.bands) * spreading.band_rows;
    const int point_z = take(depth.points);
    const int first_class = take(spreading.groups) * kClasses;
    const int item = rest;
    const Spreader<T, Head> spreader(problem, norms, item, first_class, x);
    // Of the rows before and after a cell.
    Real before[kClasses] = {}, after[kClasses] = {};
    PG_NO_UNROLL
    for (int y_cell = first_y; y_cell <= lesser(first_y + spreading.band_rows, height.points);
         ++y_cell) {
      const int first_row = height.first_output(y_cell), end_row = height.first_output(y_cell + 1);
      PG_NO_UNROLL
      for (int z = depth.first_output(point_z); z < depth.first_output(point_z + 2); ++z) {
        const int z_cell = depth.cell_of(z);
        const Real of_after = depth.weight<Real>(z_cell, z);
        const Real z_weight = z_cell == point_z ? of_after : 1 - of_after;
        PG_NO_UNROLL
        for (int y = first_row; y < end_row && z_weight != 0; ++y) {
          Real of_row[kClasses];
          spreader.of_row(z, y, of_row);
          const Real y_weight = height.weight<Real>(y_cell, y);
          PG_UNROLL
          for (int i = 0; i < kClasses; ++i) {
            before[i] += z_weight * (1 - y_weight) * of_row[i];
            after[i] += z_weight * y_weight * of_row[i];
          }
        }
      }
      const bool is_mine = y_cell > first_y && lane < kColumns && x < width.points;
      const int64_t point = (int64_t{point_z} * height.points + y_cell - 1) * width.points + x;
      PG_UNROLL
      for (int i = 0; i < kClasses; ++i) {
        const int64_t plane = int64_t{item} * problem.classes + first_class + i;
        if (is_mine && first_class + i < problem.classes)
          gradient[plane * problem.points_per_item + point] = before[i];
        before[i] = after[i];
        after[i] = 0;
      }
    }
  }
}

}  // namespace

void spread(const Segmentation& problem, void* gradient, void* norms, Stream stream) {
  visit_float(problem.logits.rows.dtype, [&](auto element) {
    using T = typename decltype(element)::Type;
    using Real = RealOf<T>;
    Spreading spreading;
    for (int rows = kMostBandRows; rows >= 1; rows /= 2) {
      spreading = {int(ceil_div(problem.width.points, kColumns)), rows,
                   int(ceil_div(problem.height.points, rows)),
                   int(ceil_div(problem.classes, kSpreadClasses<T>))};
      if (spreading.tasks(problem) >= kEnoughWarps) break;
    }
    launch(problem.head == Head::kSoftmax ? spread_gradient<T, SoftmaxHead>
                                          : spread_gradient<T, SigmoidHead>,
           grid_for(ceil_div(spreading.tasks(problem), kMaskWarps), 1 << 20), kMaskThreads, stream,
           problem, static_cast<Real*>(gradient), spreading,
           Norms<Real>{static_cast<Real*>(norms)});
  });
}

int64_t spare_doubles_of_backward(const Segmentation& problem) {
  if (!problem.resizes || problem.head != Head::kSoftmax) return 0;
  return ceil_div(
      problem.positions * (problem.sums ? 3 : 2) * format_of(problem.real_dtype()).bytes, 8);
}

Ticket backward(const Segmentation& problem, const ClassScores& gradient, void* spare,
                Stream stream, std::vector<Subject> subjects) {
  return submit(stream, std::move(subjects), [&](const OnDevice&, const Receipt& receipt) {
    const MaskPlan plan = MaskPlan::of(problem);
    visit_tile(problem, [&](auto* tile) {
      using Tile = std::remove_pointer_t<decltype(tile)>;
      using Real = typename Tile::Real;
      launch(problem.head == Head::kSoftmax ? unscore_mask<Tile, SoftmaxHead>
                                            : unscore_mask<Tile, SigmoidHead>,
             grid_for(ceil_div(plan.warps(problem), kMaskWarps), kMostVerifyingBlocks),
             kMaskThreads, stream, problem, gradient, plan, Norms<Real>{static_cast<Real*>(spare)},
             receipt);
    });
    if (problem.resizes) spread(problem, gradient.rows.data, spare, stream);
  });
}

}  // namespace pg::cuda
