// Reads each logit once, and keeps only a max and a log-sum for each position.
//
//   forward_planes      positions are adjacent, as in (N, C, H, W); also any odd strides
//   forward_short_rows  short rows that are not whole packets: a tile goes through shared memory
//   forward_rows        other rows: a few lanes, a warp or a block for each
#include "cuda/fingerprint.cuh"
#include "cuda/planes.cuh"
#include "cuda/positions.cuh"

namespace pg::cuda {
namespace {

constexpr int kRowThreads = 256;
constexpr int kLoads = 4;  // packets in flight for each thread of a row
constexpr int kLongestWarpRow = 4096;
constexpr int kFewRows = 128;         // fewer than a large card has multiprocessors
constexpr int kFewRowsThreads = 768;  // 1,024 would cap the registers at 64, and spill

constexpr int kShortRowTileBytes = 32 << 10;
constexpr int kShortRowsEach = 2;  // for each thread, at most

constexpr int kEnoughBlocks = 1024;  // to fill a large card
constexpr int kMostPlaneSlices = 32, kFewestClassesInSlice = 16;

// Returns their part of the fingerprint.
template <class T, bool kSmooth, int kCount>
__device__ __forceinline__ uint32_t add_logits(Softmax<T, kSmooth>& softmax,
                                               const RealOf<T> (&logits)[kCount],
                                               const CrossEntropy& problem, int64_t position,
                                               int first_class) {
  softmax.add_all(logits);
  uint32_t print = 0;
  PG_UNROLL
  for (int i = 0; i < kCount; ++i) {
    print += print_of(logits[i], position_key(position), first_class + i);
    if constexpr (kSmooth)
      softmax.add_to_spread(logits[i], problem.weight_of<RealOf<T>>(first_class + i));
  }
  return print;
}

// The same for the logits that read(0), read(1), ... give, with one rescale.
template <class T, bool kSmooth, int kCount, class Read>
__device__ __forceinline__ uint32_t add_group(Softmax<T, kSmooth>& softmax,
                                              const CrossEntropy& problem, int64_t position,
                                              int first_class, Read&& read) {
  RealOf<T> logits[kCount];
  PG_UNROLL
  for (int i = 0; i < kCount; ++i) logits[i] = read(i);
  RealOf<T> highest = logits[0];
  PG_UNROLL
  for (int i = 1; i < kCount; ++i) highest = fmax(highest, logits[i]);
  softmax.raise(highest);
  return add_logits<T, kSmooth>(softmax, logits, problem, position, first_class);
}

// Where positions alone would not fill the card, the block's threads form `slices` groups that take
// the same positions and different classes. A tile waits for memory twice: for its labels, and for
// everything else at once.
template <class T, bool kSmooth, bool kPackets>
__global__ void __launch_bounds__(kPlaneThreads, sizeof(T) == 8 ? 3 : 4)
    forward_planes(const __grid_constant__ CrossEntropy problem, Partials* partials, int slices) {
  using Real = RealOf<T>;
  using Planes = ThreadPlanes<T, kPackets>;
  constexpr int kPositions = Planes::kPositions;
  constexpr int kGroup = sizeof(T) == 8 ? 4 : 8;  // planes in flight, and for one rescale
  const int width = kPlaneThreads / slices, slice = threadIdx.x / width, tile = width * kPositions;
  const ClassSlice classes(problem.classes, slice, slices);
  const Finisher<Real> finish(problem);
  Totals totals{};
  PG_NO_UNROLL
  for (int64_t start = int64_t{blockIdx.x} * tile; start < problem.positions;
       start += int64_t{gridDim.x} * tile) {
    const Planes planes(problem.logits, start, problem.positions, width);
    int labels[kPositions];
    planes.read_labels(problem, labels);
    T label_logits[kPositions];
    Softmax<T, kSmooth> softmax[kPositions];
    PG_UNROLL
    for (int i = 0; i < kPositions; ++i) {
      label_logits[i] = planes.read_one(i, greater(labels[i], 0));
      softmax[i] = Softmax<T, kSmooth>::template empty<Real>();
    }
    for_each_group<kGroup>(classes.first, classes.end, [&](int first, auto size) {
      constexpr int kSize = decltype(size)::value;
      typename Planes::Values logits[kSize];
      PG_UNROLL
      for (int plane = 0; plane < kSize; ++plane) logits[plane] = planes.read(first + plane);
      PG_UNROLL
      for (int i = 0; i < kPositions; ++i) {
        const uint32_t print =
            add_group<T, kSmooth, kSize>(softmax[i], problem, planes.position(i), first,
                                         [&](int plane) { return logits[plane].at[i]; });
        totals.fingerprint += labels[i] >= 0 ? print : 0;
      }
    });
    if (slices > 1) merge_slices<kPlaneThreads>(softmax, width);
    if (slice > 0) continue;

    Real weights[kPositions];
    PG_UNROLL
    for (int i = 0; i < kPositions; ++i)
      weights[i] = problem.weight_of<Real>(greater(labels[i], 0));
    Finished<Real> finished[kPositions];
    Adjacent<Real, kPositions> maxima, log_sums;
    PG_UNROLL
    for (int i = 0; i < kPositions; ++i) {
      finished[i] = finish(softmax[i], labels[i], Real(label_logits[i]), weights[i], totals);
      maxima.at[i] = finished[i].max;
      log_sums.at[i] = finished[i].log_sum;
    }
    planes.write_saved(problem.maxima<Real>(), maxima);
    planes.write_saved(problem.log_sums<Real>(), log_sums);
    if (problem.loss.reduction != Reduction::kNone) continue;
    PG_UNROLL
    for (int i = 0; i < kPositions; ++i) {
      if (planes.is_inside(i)) finished[i].store_loss(problem, planes.position(i));
    }
  }
  store_partial(totals, partials);
}

// The spare packet lets the copy keep the alignment that the rows have in global memory.
struct RowTile {
  Packet<char> packets[kShortRowTileBytes / kPacketBytes + 1];
};

template <class T>
__device__ __forceinline__ void copy_to_shared(char* tile, const char* source, int count) {
  const Peeled<T, int> run(source, count);
  PG_NO_UNROLL
  for (int first = threadIdx.x; first < run.packets; first += kLoads * kRowThreads) {
    Packet<T> loaded[kLoads];
    PG_UNROLL
    for (int i = 0; i < kLoads; ++i) {
      loaded[i] = load_packet<T>(
          source +
          run.first_of_packet(lesser(first + i * kRowThreads, run.packets - 1)) * sizeof(T));
    }
    PG_UNROLL
    for (int i = 0; i < kLoads; ++i) {
      const int packet = first + i * kRowThreads;
      if (packet < run.packets)
        store(tile + run.first_of_packet(packet) * sizeof(T), bit_cast<uint4>(loaded[i]));
    }
  }
  if (int(threadIdx.x) < run.loose) {
    const int offset = run.loose_element(threadIdx.x) * sizeof(T);
    store(tile + offset, load<T>(source + offset));
  }
}

// A warp takes the same classes of 32 rows. Rows that are not whole packets start in different
// banks, so its reads conflict two ways at most.
template <class T, bool kSmooth>
__global__ void __launch_bounds__(kRowThreads, sizeof(T) == 8 ? 2 : 4)
    forward_short_rows(const __grid_constant__ CrossEntropy problem, Partials* partials,
                       int tile_rows) {
  using Real = RealOf<T>;
  const int slices = greater(kRowThreads / tile_rows, 1), slice = threadIdx.x / tile_rows;
  const int first_row = threadIdx.x % tile_rows;
  const ClassSlice classes(problem.classes, slice, slices);
  const Finisher<Real> finish(problem);
  Totals totals{};
  PG_NO_UNROLL
  for (int64_t start = int64_t{blockIdx.x} * tile_rows; start < problem.positions;
       start += int64_t{gridDim.x} * tile_rows) {
    const int rows = lesser<int64_t>(problem.positions - start, tile_rows);
    int64_t positions[kShortRowsEach];
    int labels[kShortRowsEach];
    PG_UNROLL
    for (int i = 0; i < kShortRowsEach; ++i)
      positions[i] = start + lesser(first_row + i * kRowThreads, rows - 1);
    read_labels(problem, positions, labels);
    const char* const source = problem.logits.rows.data + start * problem.classes * sizeof(T);
    char* const tile =
        reinterpret_cast<char*>(&block_shared<RowTile>()) + uintptr_t(source) % kPacketBytes;
    __syncthreads();  // the previous tile has been read
    copy_to_shared<T>(tile, source, rows * problem.classes);
    __syncthreads();  // this one has been written
    PG_NO_UNROLL
    for (int row = first_row; row < tile_rows; row += kRowThreads) {
      static_assert(kShortRowsEach == 2);
      const int label = row >= rows ? kIgnoredLabel : row == first_row ? labels[0] : labels[1];
      Softmax<T, kSmooth> softmax[] = {Softmax<T, kSmooth>::template empty<Real>()};
      Real label_logit = 0, weight = 0;
      if (label >= 0) {
        const T* const logits = reinterpret_cast<const T*>(tile) + row * problem.classes;
        label_logit = logits[label];
        weight = problem.weight_of<Real>(label);
        for_each_group<8>(classes.first, classes.end, [&](int first, auto size) {
          totals.fingerprint += add_group<T, kSmooth, decltype(size)::value>(
              softmax[0], problem, start + row, first, [&](int i) { return logits[first + i]; });
        });
      }
      if (slices > 1) merge_slices<kRowThreads>(softmax, tile_rows);
      if (slice == 0 && row < rows)
        finish(softmax[0], label, label_logit, weight, totals).store(problem, start + row);
    }
  }
  store_partial(totals, partials);
}

// Returns the share's part of the fingerprint.
template <class T, bool kSmooth>
__device__ __forceinline__ uint32_t add_share_of_row(Softmax<T, kSmooth>& softmax,
                                                     const CrossEntropy& problem, int64_t position,
                                                     const char* row, int member, int team) {
  using Real = RealOf<T>;
  const Peeled<T, int> run(row, problem.classes);
  uint32_t print = 0;
  PG_NO_UNROLL
  for (int first = member; first < run.packets; first += kLoads * team) {
    // Past the end, the last packet is read again: it may count towards the max, but not the sum.
    Packet<T> loaded[kLoads];
    PG_UNROLL
    for (int i = 0; i < kLoads; ++i) {
      loaded[i] = load_packet<T>(
          row + run.first_of_packet(lesser(first + i * team, run.packets - 1)) * sizeof(T));
    }
    Real logits[kLoads][Packet<T>::kSize], highest = softmax.max;
    PG_UNROLL
    for (int i = 0; i < kLoads; ++i) {
      PG_UNROLL
      for (int j = 0; j < Packet<T>::kSize; ++j)
        highest = fmax(highest, logits[i][j] = loaded[i].at[j]);
    }
    softmax.raise(highest);
    PG_UNROLL
    for (int i = 0; i < kLoads; ++i) {
      const int packet = first + i * team;
      if (packet < run.packets)
        print += add_logits<T, kSmooth>(softmax, logits[i], problem, position,
                                        run.first_of_packet(packet));
    }
  }
  PG_NO_UNROLL
  for (int i = member; i < run.loose; i += team) {
    const int c = run.loose_element(i);
    print += add_group<T, kSmooth, 1>(softmax, problem, position, c,
                                      [&](int) { return load<T>(row + c * sizeof(T)); });
  }
  return print;
}

// `team` is a power of two up to kWarp, or the block's size.
template <class T, bool kSmooth>
__global__ void __launch_bounds__(kFewRowsThreads)
    forward_rows(const __grid_constant__ CrossEntropy problem, Partials* partials, int team) {
  using Real = RealOf<T>;
  const int member = threadIdx.x % team, teams = blockDim.x / team;
  Totals totals{};
  PG_NO_UNROLL
  for (int64_t start = int64_t{blockIdx.x} * teams; start < problem.positions;
       start += int64_t{gridDim.x} * teams) {
    // A team with no row to read still takes part in its warp's shuffles.
    const int64_t position = start + threadIdx.x / team;
    const bool has_row = position < problem.positions;
    const int label = has_row ? problem.label_at(position) : kIgnoredLabel;
    auto softmax = Softmax<T, kSmooth>::template empty<Real>();
    Real label_logit = 0, weight = 0;
    if (label >= 0) {
      const char* const row = problem.logits.rows.at(position);
      label_logit = load<T>(row + label * sizeof(T));
      weight = problem.weight_of<Real>(label);
      totals.fingerprint +=
          add_share_of_row<T, kSmooth>(softmax, problem, position, row, member, team);
    }
    softmax.raise(reduce_team(softmax.max, team, [](Real a, Real b) { return greater(a, b); }));
    softmax.sum = sum_team(softmax.sum, team);
    if constexpr (kSmooth) {
      softmax.spread = sum_team(softmax.spread, team);
      softmax.weight = sum_team(softmax.weight, team);
    }
    if (has_row && member == 0)
      Finisher<Real>{problem}(softmax, label, label_logit, weight, totals).store(problem, position);
  }
  store_partial(totals, partials);
}

template <class T, bool kSmooth>
Ticket forward_as(const CrossEntropy& problem, Partials* partials, Stream stream,
                  std::vector<Subject> subjects) {
  const auto submit_tiles = [&](auto kernel, int tile, int threads, const auto&... arguments) {
    return submit_forward(kernel, ceil_div(problem.positions, tile), threads, problem, partials,
                          stream, std::move(subjects), arguments...);
  };
  const ClassScores& logits = problem.logits;
  const int64_t row_bytes = int64_t{problem.classes} * sizeof(T);
  const bool is_whole_packets = row_bytes % kPacketBytes == 0 && row_bytes > kPacketBytes;

  if (logits.is_row_major(problem.classes) && !is_whole_packets &&
      row_bytes * kWarp <= kShortRowTileBytes) {
    int rows = kShortRowsEach * kRowThreads;
    while (rows * row_bytes > kShortRowTileBytes) rows /= 2;
    return submit_tiles(forward_short_rows<T, kSmooth>, rows, kRowThreads, rows);
  }
  if (logits.has_adjacent_classes() && row_bytes > kPacketBytes) {
    const bool is_long = problem.classes > kLongestWarpRow;
    const int threads = is_long && problem.positions < kFewRows ? kFewRowsThreads : kRowThreads;
    int team = is_long ? threads : 1;
    while (team < kWarp && team * kLoads * kPacketBytes < row_bytes) team *= 2;
    return submit_tiles(forward_rows<T, kSmooth>, threads / team, threads, team);
  }
  const auto submit_planes = [&](auto kernel, int positions_per_thread) {
    int slices = 1, tile = kPlaneThreads * positions_per_thread;
    while (problem.positions < int64_t{tile} * kEnoughBlocks && slices < kMostPlaneSlices &&
           problem.classes >= 2 * slices * kFewestClassesInSlice) {
      slices *= 2;
      tile /= 2;
    }
    return submit_tiles(kernel, tile, kPlaneThreads, slices);
  };
  return has_packet_planes(problem)
             ? submit_planes(forward_planes<T, kSmooth, true>, ThreadPlanes<T, true>::kPositions)
             : submit_planes(forward_planes<T, kSmooth, false>, ThreadPlanes<T, false>::kPositions);
}

}  // namespace

Ticket forward(const CrossEntropy& problem, Partials* partials, Stream stream,
               std::vector<Subject> subjects) {
  return visit_variant(problem, [&](auto element, auto smooths) {
    return forward_as<typename decltype(element)::Type, decltype(smooths)::value>(
        problem, partials, stream, std::move(subjects));
  });
}

}  // namespace pg::cuda
