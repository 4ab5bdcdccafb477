// The two ways of bringing a task's logits to a head, tile by tile: as they are, or resized.
//
// Each calls work(tile), and returns the logits' fingerprint. With a `gradient` it is a backward
// pass: the tile's values come from the loss's gradient, and what work() wrote goes to `gradient`.
#pragma once

#include "cpu/simd/kernels.h"
#include "cpu/simd/mask_tile.h"

namespace pg::cpu::PG_ISA {

// A tile's worth, from `first` on.
template <class Real>
PG_INLINE void fetch_labels(const Segmentation& problem, const char* labels, int first) {
  PG_UNROLL
  for (int i = 0; i < kTilePositions<Real>; i += 8)
    prefetch(labels, (first + i) * problem.target.layout.stride[0]);
}

// Runs are copied, since planes a power of two apart would evict each other between two sweeps.
template <class Real, class Work>
uint32_t walk_in_place(const Segmentation& problem, MaskTask task, const ClassScores* gradient,
                       Work& work) {
  constexpr int kRunBytes = 128 << 10, kLongestRun = 1024, kShortestRun = 128;
  const int planes = problem.planes();
  const int fitting = kRunBytes / sizeof(Real) / planes / kShortestRun * kShortestRun;
  const int most =
      lesser<int64_t>(lesser(greater(fitting, kShortestRun), kLongestRun), task.end - task.first);
  MaskRun<Real> run(problem, most);
  const Buffer<Real> staged(run.stride * planes);
  const ClassScores& logits = problem.logits;
  Fingerprint fingerprint;
  MaskTile<Real> tile;
  const int64_t origin = task.item * problem.positions_per_item;
  for (int64_t begin = origin + task.first; begin < origin + task.end; begin += most) {
    const int count = lesser<int64_t>(origin + task.end - begin, most);
    run.read(begin, count);
    if (gradient && !run.is_reduced())
      read_tile<Real>(problem.loss.values, begin, count, run.values);
    // An argmax sweeps once and keeps no fingerprint, so whole tiles of Reals need no copy.
    const Layout& layout = logits.rows.layout;
    const bool is_direct = problem.head == Head::kArgmax &&
                           logits.rows.dtype == problem.real_dtype() &&
                           logits.has_adjacent_positions() && count % kTilePositions<Real> == 0 &&
                           begin % layout.size[0] + count <= layout.size[0];
    Real* const values = is_direct ? reinterpret_cast<Real*>(logits.rows.at(begin)) : staged;
    tile.stride = is_direct ? logits.class_stride / int64_t{sizeof(Real)} : run.stride;
    for (int c = 0; c < planes && !is_direct; ++c)
      stage_logits(logits, c, begin, count, staged + c * run.stride, fingerprint);
    const int64_t next = lesser(begin + count, problem.positions - 1);
    const TileAhead next_logits{logits.rows.at(next), logits.class_stride,
                                kLanes<Real> * layout.stride[0]};
    const TileAhead next_targets{problem.target.at(next), problem.target_class_stride,
                                 kLanes<Real> * problem.target.layout.stride[0]};
    for (int i = 0; i < count; i += kTilePositions<Real>) {
      if (!problem.is_dense) fetch_labels<Real>(problem, next_targets.first, i);
      tile.label = load_slots<Real>(run.label + i);
      tile.weight = load_slots<Real>(run.weight + i);
      tile.values = load_slots<Real>(run.values + i);
      tile.planes = values + i;
      tile.dense = problem.is_dense ? run.dense + i : nullptr;
      tile.next_logits = next_logits.after(i / kLanes<Real>);
      tile.next_targets = next_targets.after(i / kLanes<Real>);
      work(tile);
      store_slots<Real>(run.values + i, tile.values);
    }
    if (!gradient && !run.is_reduced())
      write_tile<Real>(problem.loss.values, begin, count, run.values);
    for (int c = 0; gradient && c < planes; ++c)
      write_tile<Real>(gradient->plane(c), begin, count, staged + c * run.stride);
  }
  return fingerprint.value();
}

// The lanes of a vector are neighbouring cells of a row, and a slot is one output of each. So
// blending is plain vector arithmetic in both directions, and only labels are gathered.
template <class Real>
class ResizedWalk {
  using V = Vector<Real>;
  static constexpr int kWidth = kLanes<Real>, kPositions = kTilePositions<Real>;
  static constexpr int kClassesAhead = 6;

  // A row of the logits that an output row is blended from.
  struct SourceRow {
    Real weight;
    int place;  // in the cache
    const Real* staged;
  };

 public:
  // The gradient is contiguous Reals, and is added to.
  ResizedWalk(const Segmentation& problem, const ClassScores* gradient)
      : problem_(problem),
        gradient_(gradient),
        classes_(problem.classes),
        stride_(padded<Real>(problem.width.cells() + kWidth)),
        most_rounds_(ceil_div(problem.width.cells(), kWidth) *
                     ceil_div(problem.width.most_in_cell(), kSlots)),
        row_count_(problem.depth.points > 1 ? 4 : 2),
        run_(problem, problem.width.outputs),
        staged_(row_count_ * classes_ * stride_),
        shares_(gradient ? 2 * classes_ * stride_ : 0),
        gradients_(gradient ? row_count_ * classes_ * stride_ : 0),
        planes_(int64_t{classes_} * kPositions),
        dense_(problem.is_dense ? int64_t{classes_} * kPositions : 0),
        round_cells_(most_rounds_),
        outputs_(most_rounds_ * kPositions),
        weights_(most_rounds_ * kPositions) {
    plan_rounds();
  }

  template <class Work>
  uint32_t run(MaskTask task, Work& work) {
    const Axis &depth = problem_.depth, &height = problem_.height;
    const bool by_depth = &problem_.band_axis() == &depth;
    const int first = problem_.band_axis().first_output(task.first);
    const int end = problem_.band_axis().first_output(task.end);
    for (int z = by_depth ? first : 0; z < (by_depth ? end : depth.outputs); ++z) {
      for (int y = by_depth ? 0 : first; y < (by_depth ? height.outputs : end); ++y)
        walk_row(task.item, z, y, work);
    }
    for (int place = 0; place < row_count_; ++place) hand_back(place);
    return fingerprint_.value();
  }

 private:
  // A round takes up to kSlots outputs from each cell of a vector. An empty place points just past
  // the row, at a position that is ignored.
  void plan_rounds() {
    const Axis& width = problem_.width;
    for (int cell = 0; cell < width.cells(); cell += kWidth) {
      int firsts[kWidth + 1], most = 0;
      for (int lane = 0; lane <= kWidth; ++lane) firsts[lane] = width.first_output(cell + lane);
      for (int lane = 0; lane < kWidth; ++lane)
        most = greater(most, firsts[lane + 1] - firsts[lane]);
      for (int taken = 0; taken < most; taken += kSlots, ++rounds_) {
        round_cells_[rounds_] = cell;
        for (int place = 0; place < kPositions; ++place) {
          const int lane = place % kWidth, output = firsts[lane] + taken + place / kWidth;
          const bool exists = output < firsts[lane + 1];
          outputs_[rounds_ * kPositions + place] = exists ? output : width.outputs;
          weights_[rounds_ * kPositions + place] =
              exists ? width.weight<Real>(cell + lane, output) : 0;
        }
      }
    }
  }

  // Place i of a staged row holds the point before cell i. Rows that are needed together differ
  // in parity, which chooses their place in the cache.
  SourceRow source_row(int item, int z, int y, Real weight) {
    const int points = problem_.width.points, place = z % 2 * 2 + y % 2;
    const int64_t first =
        item * problem_.points_per_item + (int64_t{z} * problem_.height.points + y) * points;
    Real* const staged = staged_ + place * classes_ * stride_;
    if (cached_[place] != first) hand_back(place);
    const ClassScores& logits = problem_.logits;
    const char* const source = logits.rows.at(first);
    for (int c = 0; cached_[place] != first && c < classes_; ++c) {
      // A row is too short for the hardware to see the next class's coming.
      for (int x = 0; x < points; x += 16)
        prefetch(source, (c + kClassesAhead) * logits.class_stride + x * problem_.point_stride[3]);
      Real* const row = staged + c * stride_;
      stage_logits(problem_.logits, c, first, points, row + 1, fingerprint_);
      row[0] = row[1];
      row[points + 1] = row[points];
    }
    cached_[place] = first;
    return {weight, place, staged};
  }

  template <class Work>
  void walk_row(int item, int z, int y, Work& work) {
    const Axis &depth = problem_.depth, &height = problem_.height;
    const int z_cell = depth.cell_of(z), y_cell = height.cell_of(y);
    const Real z_weight = row_count_ == 4 ? depth.weight<Real>(z_cell, z) : 0;
    const Real y_weight = height.weight<Real>(y_cell, y);
    for (int i = 0; i < row_count_; ++i) {
      rows_[i] = source_row(item, i / 2 ? depth.after(z_cell) : depth.before(z_cell),
                            i % 2 ? height.after(y_cell) : height.before(y_cell),
                            (i / 2 ? z_weight : 1 - z_weight) * (i % 2 ? y_weight : 1 - y_weight));
    }
    const int count = problem_.width.outputs;
    const int64_t begin =
        item * problem_.positions_per_item + (int64_t{z} * height.outputs + y) * count;
    run_.read(begin, count);
    const bool has_values = !run_.is_reduced();
    if (gradient_ && has_values) read_tile<Real>(problem_.loss.values, begin, count, run_.values);
    MaskTile<Real> tile;
    tile.planes = planes_;
    tile.dense = dense_;
    tile.stride = kPositions;
    tile.weight = load_slots<Real>(run_.weight);
    alignas(64) Real picked[kPositions];
    const char* const next_labels =
        problem_.target.at(lesser(begin + count, problem_.positions - 1));
    for (int round = 0; round < rounds_; ++round) {
      fetch_labels<Real>(problem_, next_labels, round * kPositions);
      const int* const outputs = outputs_ + round * kPositions;
      const auto pick = [&](const Real* values, Real* into) PG_LAMBDA {
        for (int place = 0; place < kPositions; ++place) into[place] = values[outputs[place]];
        return load_slots(into);
      };
      tile.label = pick(run_.label, picked);
      if (problem_.weight) tile.weight = pick(run_.weight, picked);
      if (gradient_ && has_values) tile.values = pick(run_.values, picked);
      for (int c = 0; problem_.is_dense && c < classes_; ++c)
        pick(run_.dense + c * run_.stride, dense_ + c * kPositions);
      row_count_ == 2 ? blend<2>(round) : blend<4>(round);
      work(tile);
      if (gradient_) {
        share_out(round);
      } else if (has_values) {
        store_slots(picked, tile.values);
        for (int place = 0; place < kPositions; ++place)
          run_.values[outputs[place]] = picked[place];
      }
    }
    if (gradient_) {
      add_shares();
    } else if (has_values) {
      write_tile<Real>(problem_.loss.values, begin, count, run_.values);
    }
  }

  template <int kRows>
  void blend(int round) {
    const Slots<V> weight = load_slots<Real>(weights_ + round * kPositions);
    SourceRow rows[kRows];
    memcpy(rows, rows_, sizeof(rows));
    Real* const planes = planes_;
    const int64_t stride = stride_, classes = classes_, cell = round_cells_[round];
    for (int64_t c = 0; c < classes; ++c) {
      V before{}, after{};
      PG_UNROLL
      for (const SourceRow& row : rows) {
        before += row.weight * load<V>(row.staged + c * stride + cell);
        after += row.weight * load<V>(row.staged + c * stride + cell + 1);
      }
      Slots<V> logits;
      PG_EACH_SLOT(k) logits[k] = (1 - weight[k]) * before + weight[k] * after;
      store_slots(planes + c * kPositions, logits);
    }
  }

  // Each cell's gradient, split between its two points.
  void share_out(int round) {
    const Slots<V> weight = load_slots<Real>(weights_ + round * kPositions);
    const bool is_first = round == 0 || round_cells_[round - 1] != round_cells_[round];
    const Real* const planes = planes_;
    const int64_t stride = stride_, classes = classes_;
    Real* shares = shares_ + round_cells_[round];
    for (int64_t c = 0; c < classes; ++c, shares += 2 * stride) {
      const Slots<V> gradient = load_slots(planes + c * kPositions);
      V before = is_first ? V{} : load<V>(shares),
        after = is_first ? V{} : load<V>(shares + stride);
      PG_EACH_SLOT(k) {
        before += (1 - weight[k]) * gradient[k];
        after += weight[k] * gradient[k];
      }
      store(shares, before);
      store(shares + stride, after);
    }
  }

  // Into the cached rows: the gradient's own are a plane apart, and would evict each other.
  void add_shares() {
    const int64_t points = problem_.width.points, stride = stride_, classes = classes_;
    for (int i = 0; i < row_count_; ++i) {
      const auto [weight, place, staged] = rows_[i];
      if (weight == 0) continue;  // and the row may be another task's
      const bool adds = has_gradient_[place];
      has_gradient_[place] = true;
      const Real* shares = shares_;
      Real* row = gradients_ + place * classes * stride;
      for (int64_t c = 0; c < classes; ++c, shares += 2 * stride, row += stride) {
        for (int64_t x = 0; x < points; x += kWidth) {
          const V share = load<V>(shares + x + 1) + load<V>(shares + stride + x);
          store(row + x, (adds ? load<V>(row + x) : V{}) + weight * share);
        }
      }
    }
  }

  void hand_back(int place) {
    if (!has_gradient_[place]) return;
    has_gradient_[place] = false;
    const int points = problem_.width.points;
    char* const first = gradient_->rows.at(cached_[place]);
    const int64_t class_stride = gradient_->class_stride;
    for (int c = 0; c < classes_; ++c) {
      for (int x = 0; x < points; x += kWidth)
        prefetch(first, (c + kClassesAhead) * class_stride + x * sizeof(Real));
      Real* __restrict const row = reinterpret_cast<Real*>(first + c * class_stride);
      const Real* __restrict const sums = gradients_ + (place * classes_ + c) * stride_;
      for (int x = 0; x < points; ++x) row[x] += sums[x];
    }
  }

  const Segmentation& problem_;
  const ClassScores* const gradient_;
  const int classes_;
  const int64_t stride_, most_rounds_;
  const int row_count_;
  MaskRun<Real> run_;
  Buffer<Real> staged_, shares_, gradients_, planes_, dense_;
  Buffer<int> round_cells_, outputs_;
  Buffer<Real> weights_;  // of the point after
  int rounds_ = 0;
  SourceRow rows_[4];
  int64_t cached_[4] = {-1, -1, -1, -1};  // each row's first point, counted through the batch
  bool has_gradient_[4] = {};
  Fingerprint fingerprint_;
};

template <class Real, class Work>
uint32_t walk(const Segmentation& problem, MaskTask task, const ClassScores* gradient, Work& work) {
  return problem.resizes ? ResizedWalk<Real>(problem, gradient).run(task, work)
                         : walk_in_place<Real>(problem, task, gradient, work);
}

}  // namespace pg::cpu::PG_ISA
