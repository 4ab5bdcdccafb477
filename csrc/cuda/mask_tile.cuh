// The Tiles of core/heads.h on CUDA: a thread's four positions, with their logits read in place or
// resized. A warp takes a range of one item's tiles, so that its sums belong to that item.
#pragma once

#include "core/heads.h"
#include "cuda/api.h"
#include "cuda/collectives.cuh"
#include "cuda/fingerprint.cuh"
#include "cuda/math.cuh"

namespace pg::cuda {

inline constexpr int kMaskThreads = 128, kMaskWarps = kMaskThreads / kWarp;

// Stands for a dtype that is looked at with every load.
struct AnyElement {};

template <class T>
using MaskReal = std::conditional_t<std::is_same_v<T, AnyElement>, double, RealOf<T>>;

// It depends on the problem alone, so that sums are added in one order on every card.
struct MaskPlan {
  int64_t tiles;  // of an item; one for a warp
  int shares;     // of an item; one for a warp
  int rounds;     // that a resized tile may need

  static MaskPlan of(const Segmentation& problem) {
    constexpr int64_t kWarps = 16384, kMostSums = 1 << 21;  // 16 MB of doubles
    const int64_t cells =
        int64_t{problem.depth.outputs} * problem.height.outputs * problem.width.cells();
    const int64_t tiles = problem.resizes ? ceil_div(cells, kWarp)
                                          : ceil_div(problem.positions_per_item, kSlots * kWarp);
    const int64_t warps =
        problem.sums ? lesser(kWarps, kMostSums / (int64_t{problem.classes} * kSums)) : kWarps;
    const int64_t each = ceil_div(tiles, greater<int64_t>(warps / problem.items, 1));
    return {tiles, int(ceil_div(tiles, each)),
            problem.resizes ? int(ceil_div(problem.width.most_in_cell(), kSlots)) : 1};
  }

  PG_INLINE int64_t warps(const Segmentation& problem) const {
    return int64_t{problem.items} * shares;
  }
};

template <class T>
__device__ __forceinline__ MaskReal<T> load_logit(const Segmentation& problem,
                                                  const char* address) {
  if constexpr (std::is_same_v<T, AnyElement>) {
    return load_real<double>(address, problem.logits.rows.dtype);
  } else {
    return load<T>(address);
  }
}

template <class T>
class MaskTile {
 public:
  using Real = MaskReal<T>;
  using V = Real;
  using Bits = Unsigned<sizeof(Real)>;
  using Math = DeviceMath;

  Slots<Real> label, weight;
  Slots<int64_t> position;  // one that exists, even in an empty slot
  int filled;               // slots
  uint32_t print = 0;
  double* sums;  // this warp's, by class
  bool starts_sums;

  __device__ __forceinline__ Slots<Real> targets(int c) const {
    Slots<Real> values;
    visit_dtype(problem_.target.dtype, [&](auto element) {
      PG_EACH_SLOT(k) {
        values[k] = static_cast<Real>(
            load<typename decltype(element)::Type>(target_[k] + c * problem_.target_class_stride));
      }
    });
    return values;
  }

  // Every lane calls it. Lanes trade halves, so that four sums take six shuffles and not twenty.
  __device__ __forceinline__ void add_sums(int c, const ClassSums<Real>& mine) const {
    const bool is_odd = threadIdx.x & 1, is_upper = threadIdx.x & 2;
    const auto trade = [](Real first, Real second, bool keeps_second, int distance) {
      return (keeps_second ? second : first) + shuffle_xor(keeps_second ? first : second, distance);
    };
    Real sum = trade(trade(mine.at[0], mine.at[1], is_odd, 1),
                     trade(mine.at[2], mine.at[3], is_odd, 1), is_upper, 2);
    PG_UNROLL
    for (int distance = kSums; distance < kWarp; distance *= 2) sum += shuffle_xor(sum, distance);
    if (threadIdx.x % kWarp >= kSums) return;
    // One thread owns each total, so the order is fixed. The atomic only spares it a wait.
    double* const total = sums + c * kSums + threadIdx.x % kWarp;
    if (starts_sums) {
      *total = sum;
    } else {
      atomicAdd(total, double{sum});
    }
  }

 protected:
  __device__ __forceinline__ explicit MaskTile(const Segmentation& problem) : problem_(problem) {}

  // Call once `position` and `filled` are set.
  __device__ __forceinline__ void read_labels() {
    PG_EACH_SLOT(k) target_[k] = problem_.target.at(position[k]);
    int labels[kSlots] = {};
    if (!problem_.is_dense) {
      visit_dtype(problem_.target.dtype, [&](auto element) {
        PG_EACH_SLOT(k) {
          labels[k] = Segmentation::classify(load<typename decltype(element)::Type>(target_[k]),
                                             problem_.classes, problem_.valid_labels,
                                             problem_.ignored_value);
        }
      });
    }
    PG_EACH_SLOT(k) {
      label[k] = k < filled ? labels[k] : kIgnoredLabel;
      weight[k] = problem_.weight_of<Real>(greater(labels[k], 0));
    }
  }

  const Segmentation& problem_;
  Slots<const char*> target_;
};

// A thread's positions lie a warp apart, which suits any strides.
template <class T>
class InPlaceTile : public MaskTile<T> {
  using Base = MaskTile<T>;
  using Base::problem_;

 public:
  using typename Base::Real;
  static constexpr int kGroup = sizeof(Real) == 8 ? 2 : 8;
  static constexpr bool kResizes = false;

  __device__ __forceinline__ InPlaceTile(const Segmentation& problem, int item, int64_t tile, int)
      : Base(problem) {
    const int64_t first = tile * kSlots * kWarp + threadIdx.x % kWarp;
    const int64_t count = problem.positions_per_item;
    this->filled = lesser<int64_t>(ceil_div(greater<int64_t>(count - first, 0), kWarp), kSlots);
    PG_EACH_SLOT(k) {
      this->position[k] = item * count + lesser(first + k * kWarp, count - 1);
      rows_[k] = problem.logits.rows.at(this->position[k]);
    }
    this->read_labels();
  }

  template <bool kFirst>
  __device__ __forceinline__ Slots<Real> logits(int c) {
    Slots<Real> values;
    PG_EACH_SLOT(k) {
      values[k] = load_logit<T>(problem_, rows_[k] + c * problem_.logits.class_stride);
      if (kFirst) this->print += print_of(values[k], position_key(this->position[k]), c);
    }
    return values;
  }

  __device__ __forceinline__ void aim_at(const ClassScores& gradient) {
    PG_EACH_SLOT(k) results_[k] = gradient.rows.at(this->position[k]);
    result_stride_ = gradient.class_stride;
  }

  __device__ __forceinline__ void write(int c, const Slots<Real>& gradient) const {
    PG_EACH_SLOT(k) {
      if (k < this->filled) store(results_[k] + c * result_stride_, T(gradient[k]));
    }
  }

 private:
  Slots<const char*> rows_;
  Slots<char*> results_;
  int64_t result_stride_;
};

// One cell of one output row: the logits at its two points, blended from two rows or four.
template <class T>
class CellOfRow {
  using Real = MaskReal<T>;

 public:
  struct Ends {
    Real before, after;

    // Spelled out, since every kernel must round it alike: one subtracts another's max.
    __device__ __forceinline__ Real at(Real weight) const {
      return std::fma(weight, after, (1 - weight) * before);
    }
  };

  __device__ __forceinline__ CellOfRow(const Segmentation& problem, int item, int z, int y,
                                       int cell)
      : problem_(problem) {
    const Axis &depth = problem.depth, &height = problem.height, &width = problem.width;
    const int64_t* const stride = problem.point_stride;
    const int z_cell = depth.points > 1 ? depth.cell_of(z) : 1, y_cell = height.cell_of(y);
    z_weight_ = depth.weight<Real>(z_cell, z);
    y_weight_ = height.weight<Real>(y_cell, y);
    corner_ = problem.logits.rows.data + item * stride[0] + depth.before(z_cell) * stride[1] +
              height.before(y_cell) * stride[2] + width.before(cell) * stride[3];
    z_step_ = (depth.after(z_cell) - depth.before(z_cell)) * stride[1];
    y_step_ = (height.after(y_cell) - height.before(y_cell)) * stride[2];
    x_step_ = (width.after(cell) - width.before(cell)) * stride[3];
  }

  // see(logit, corner) is shown each value that is read.
  template <class See>
  __device__ __forceinline__ Ends ends(int c, See&& see) const {
    const auto in_plane = [&](const char* corner, int first) {
      Real values[4];
      PG_UNROLL
      for (int i = 0; i < 4; ++i) {
        values[i] = load_logit<T>(problem_, corner + (i / 2 ? y_step_ : 0) + (i % 2 ? x_step_ : 0));
        see(values[i], first + i);
      }
      return Ends{Ends{values[0], values[2]}.at(y_weight_),
                  Ends{values[1], values[3]}.at(y_weight_)};
    };
    const char* const corner = corner_ + c * problem_.logits.class_stride;
    const Ends front = in_plane(corner, 0);
    if (problem_.depth.points == 1) return front;
    const Ends back = in_plane(corner + z_step_, 4);
    return {Ends{front.before, back.before}.at(z_weight_),
            Ends{front.after, back.after}.at(z_weight_)};
  }

 private:
  const Segmentation& problem_;
  const char* corner_;
  int64_t z_step_, y_step_, x_step_;
  Real z_weight_, y_weight_;
};

// A thread's positions are neighbours in one cell, so they share its loads.
template <class T>
class ResizedTile : public MaskTile<T> {
  using Base = MaskTile<T>;

  struct Place {
    int row, cell;
    bool exists;

    __device__ __forceinline__ Place(const Segmentation& problem, int64_t tile) {
      const int64_t index = tile * kWarp + threadIdx.x % kWarp;
      row = divide_nonnegative(index, problem.width.cells());
      cell = index - int64_t{row} * problem.width.cells();
      exists = row < problem.depth.outputs * problem.height.outputs;
      row = exists ? row : 0;
    }
  };

 public:
  using typename Base::Real;
  static constexpr int kGroup = sizeof(Real) == 8 ? 2 : 4;
  static constexpr bool kResizes = true;

  __device__ __forceinline__ ResizedTile(const Segmentation& problem, int item, int64_t tile,
                                         int round)
      : ResizedTile(problem, item, Place(problem, tile), round) {}

  template <bool kFirst>
  __device__ __forceinline__ Slots<Real> logits(int c) {
    const auto ends = cell_.ends(c, [&](Real logit, int corner) {
      if (kFirst) this->print += print_of(logit, position_key(8 * this->position[0] + corner), c);
    });
    Slots<Real> values;
    PG_EACH_SLOT(k) values[k] = ends.at(weights_[k]);
    return values;
  }

 private:
  __device__ __forceinline__ ResizedTile(const Segmentation& problem, int item, Place place,
                                         int round)
      : Base(problem),
        cell_(problem, item, place.row / problem.height.outputs, place.row % problem.height.outputs,
              place.cell) {
    const Axis& width = problem.width;
    const int first = width.first_output(place.cell) + round * kSlots;
    const int left = place.exists ? width.first_output(place.cell + 1) - first : 0;
    this->filled = lesser(greater(left, 0), kSlots);
    const int64_t start = item * problem.positions_per_item + int64_t{place.row} * width.outputs;
    PG_EACH_SLOT(k) {
      this->position[k] = start + lesser(first + k, width.outputs - 1);
      weights_[k] = width.weight<Real>(place.cell, first + k);
    }
    this->read_labels();
  }

  CellOfRow<T> cell_;
  Slots<Real> weights_;
};

// One array after another, with a value for each position.
template <class Real>
struct Norms {
  Real* values;

  __device__ __forceinline__ void put(const Segmentation& problem, int64_t position,
                                      const Norm<Real>& norm) const {
    values[position] = norm.max;
    values[problem.positions + position] = norm.divisor;
    if (problem.sums) values[2 * problem.positions + position] = norm.dot;
  }

  __device__ __forceinline__ Norm<Real> get(const Segmentation& problem, int64_t position) const {
    return {values[position], values[problem.positions + position],
            problem.sums ? values[2 * problem.positions + position] : 0};
  }
};

// The second half of a resized gradient, from the norms that a first launch has left.
void spread(const Segmentation& problem, void* gradient, void* norms, Stream stream);

template <template <class...> class Head, class Real>
using HeadFor = Head<Real, Real, Unsigned<sizeof(Real)>, DeviceMath>;

// Calls visit(tile, item) for each tile of this warp's shares, with all its lanes, and returns
// their part of the fingerprint.
template <class Tile, class Visitor>
__device__ __forceinline__ uint32_t for_each_tile(const Segmentation& problem, const MaskPlan& plan,
                                                  double* sums, Visitor&& visit) {
  uint32_t print = 0;
  PG_NO_UNROLL
  for (int64_t warp = int64_t{blockIdx.x} * kMaskWarps + threadIdx.x / kWarp;
       warp < plan.warps(problem); warp += gridDim.x * kMaskWarps) {
    const int item = divide_nonnegative(warp, plan.shares);
    bool is_first = true;
    PG_NO_UNROLL
    for (int64_t index = warp - int64_t{item} * plan.shares; index < plan.tiles;
         index += plan.shares) {
      PG_NO_UNROLL
      for (int round = 0; round < plan.rounds; ++round) {
        Tile tile(problem, item, index, round);
        if (round > 0 && !__any_sync(0xffffffffu, tile.filled)) break;
        tile.sums = sums ? sums + warp * problem.classes * kSums : nullptr;
        tile.starts_sums = is_first;
        is_first = false;
        visit(tile, item);
        print += tile.print;
      }
    }
  }
  return print;
}

// Calls visit(Tile*) with a null pointer of the type that the kernels are compiled for.
template <class Visitor>
auto visit_tile(const Segmentation& problem, Visitor&& visit) {
  return visit_float(problem.logits.rows.dtype, [&](auto element) {
    using T = typename decltype(element)::Type;
    return problem.resizes ? visit(static_cast<ResizedTile<T>*>(nullptr))
                           : visit(static_cast<InPlaceTile<T>*>(nullptr));
  });
}

}  // namespace pg::cuda
