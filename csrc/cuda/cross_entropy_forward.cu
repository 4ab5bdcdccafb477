// Reads each logit once, and keeps only a max and a log-sum for each position.
//
//   forward_planes      positions are adjacent, as in (N, C, H, W); also any odd strides
//   forward_short_rows  classes are adjacent and few: a tile of rows goes through shared memory
//   forward_long_rows   a warp or a block for each row
#include "cuda/loss.cuh"
#include "cuda/planes.cuh"

namespace pg::cuda {
namespace {

constexpr int kShortRowThreads = 256;
constexpr int kShortRowTileBytes = 32 << 10;
constexpr int kMostLanesForShortRow = 8;
constexpr int kLongRowThreads = 256;
constexpr int kMostThreads = 1024;
constexpr int kLongestWarpRow = 4096;
constexpr int kFewRows = 512;        // too few to fill a card with blocks of kLongRowThreads
constexpr int kFewPositions = 8192;  // too few to fill a card with a thread for several of them
constexpr int kLoads = 4;            // packets in flight for each thread of a long row

template <class T, bool kSmooth>
using Softmax = RunningSoftmax<RealOf<T>, ScalarMath, kSmooth>;

template <class T>
__device__ __forceinline__ RealOf<T> label_logit(const char* row, int64_t class_stride, int label) {
  return load<T>(row + greater(label, 0) * class_stride);
}

// Saves what the backward pass needs of one position, and adds its loss to the totals.
template <class Real, bool kSmooth>
__device__ __forceinline__ void finish_position(
    const CrossEntropy& problem, int64_t position, int label, Real logit,
    const RunningSoftmax<Real, ScalarMath, kSmooth>& softmax, Totals& totals) {
  Real loss = 0, log_sum = 0;
  if (label >= 0) {
    const Real weight = problem.weight_of<Real>(label);
    log_sum = softmax.log_sum();
    loss = softmax.loss(log_sum, logit, weight, problem.smoothing<Real>());
    totals.loss += loss;
    totals.weight += weight;
    if (!(magnitude(loss) < problem.loss.term_limit<Real>())) {
      totals.suspects |= 1 << CrossEntropy::kLogits;
      log_sum = with_sign_bit<Unsigned<sizeof(Real)>, Real>(log_sum);
    }
  } else if (label == kBadLabel) {
    totals.suspects |= 1 << CrossEntropy::kTarget;
    loss = not_a_number<Real>();
  }
  problem.maxima<Real>()[position] = softmax.max;
  problem.log_sums<Real>()[position] = log_sum;
  if (problem.loss.reduction == Reduction::kNone)
    store_real(problem.loss.values.at(position), problem.loss.values.dtype, loss);
}

// Every thread of the warp, or of the block for a larger team, calls it. Each gets its team's
// softmax.
template <class Real, bool kSmooth>
__device__ __forceinline__ void merge_team(RunningSoftmax<Real, ScalarMath, kSmooth>& softmax,
                                           int size) {
  if (size == 1) return;
  softmax.raise(reduce_team(softmax.max, size, [](Real a, Real b) { return greater(a, b); }));
  softmax.sum = sum_team(softmax.sum, size);
  if constexpr (kSmooth) {
    softmax.spread = sum_team(softmax.spread, size);
    softmax.weight = sum_team(softmax.weight, size);
  }
}

template <class Real, bool kSmooth>
__device__ __forceinline__ void add_logit(RunningSoftmax<Real, ScalarMath, kSmooth>& softmax,
                                          Real logit, const CrossEntropy& problem, int c) {
  softmax.add(logit);
  if constexpr (kSmooth) softmax.add_to_spread(logit, problem.weight_of<Real>(c));
}

template <class Real, int kTile>
struct TileSoftmax {
  Real max[kTile], sum[kTile], spread[kTile];
};

template <class T, bool kSmooth, bool kPackets>
__global__ void __launch_bounds__(kPlaneThreads, 4)
    forward_planes(const __grid_constant__ CrossEntropy problem, Totals* partials) {
  using Real = RealOf<T>;
  using Planes = ThreadPlanes<T, kPackets>;
  constexpr int kPositions = Planes::kPositions;
  constexpr int kGroup = sizeof(T) == 8 ? 4 : 8;  // planes in flight, and for one rescale
  auto& tile = block_shared<TileSoftmax<Real, Planes::kTile>>();
  Totals totals{};
  PG_NO_UNROLL
  for (int64_t start = int64_t{blockIdx.x} * Planes::kTile; start < problem.positions;
       start += int64_t{gridDim.x} * Planes::kTile) {
    const Planes planes(problem.logits, start, problem.positions);
    Softmax<T, kSmooth> softmax[kPositions];
    PG_UNROLL
    for (auto& state : softmax) state = Softmax<T, kSmooth>::template empty<Real>();
    for_each_group<kGroup>(0, problem.classes, [&](int first, auto size) {
      constexpr int kSize = decltype(size)::value;
      typename Planes::Values logits[kSize];
      PG_UNROLL
      for (int plane = 0; plane < kSize; ++plane) logits[plane] = planes.read(first + plane);
      PG_UNROLL
      for (int i = 0; i < kPositions; ++i) {
        Real highest = logits[0].at[i];
        PG_UNROLL
        for (int plane = 1; plane < kSize; ++plane)
          highest = fmax(highest, Real(logits[plane].at[i]));
        softmax[i].raise(highest);
        PG_UNROLL
        for (int plane = 0; plane < kSize; ++plane)
          add_logit(softmax[i], Real(logits[plane].at[i]), problem, first + plane);
      }
    });

    // Positions change hands, so that a warp's labels and results are adjacent in memory.
    __syncthreads();  // the previous tile has been read
    PG_UNROLL
    for (int i = 0; i < kPositions; ++i) {
      tile.max[Planes::place_in_tile(i)] = softmax[i].max;
      tile.sum[Planes::place_in_tile(i)] = softmax[i].sum;
      if constexpr (kSmooth) tile.spread[Planes::place_in_tile(i)] = softmax[i].spread;
    }
    __syncthreads();  // this one has been written

    constexpr int kBatch = kPositions < 4 ? kPositions : 4;
    PG_NO_UNROLL
    for (int first = threadIdx.x; first < Planes::kTile; first += kBatch * kPlaneThreads) {
      int64_t positions[kBatch];
      int labels[kBatch];
      Real logits[kBatch];
      PG_UNROLL
      for (int i = 0; i < kBatch; ++i)
        positions[i] = lesser(start + first + i * kPlaneThreads, problem.positions - 1);
      read_labels(problem, positions, labels);
      PG_UNROLL
      for (int i = 0; i < kBatch; ++i)
        logits[i] = label_logit<T>(problem.logits.rows.at(positions[i]),
                                   problem.logits.class_stride, labels[i]);
      PG_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        const int place = first + i * kPlaneThreads;
        if (start + place >= problem.positions) continue;
        const Softmax<T, kSmooth> state{tile.max[place], tile.sum[place],
                                        kSmooth ? tile.spread[place] : 0, softmax[0].weight};
        finish_position(problem, positions[i], labels[i], logits[i], state, totals);
      }
    }
  }
  store_partial(totals, partials);
}

// The spare packet lets the copy keep the alignment that the rows have in global memory.
struct RowTile {
  Packet<char> packets[kShortRowTileBytes / kPacketBytes + 1];
};

template <class T, bool kSmooth>
__global__ void __launch_bounds__(kShortRowThreads, 4)
    forward_short_rows(const __grid_constant__ CrossEntropy problem, Totals* partials, int lanes,
                       int tile_rows) {
  using Real = RealOf<T>;
  const int classes = problem.classes, lane = threadIdx.x % lanes;
  Totals totals{};
  PG_NO_UNROLL
  for (int64_t start = int64_t{blockIdx.x} * tile_rows; start < problem.positions;
       start += int64_t{gridDim.x} * tile_rows) {
    const int rows = lesser<int64_t>(problem.positions - start, tile_rows);
    const char* const source = problem.logits.rows.data + start * classes * sizeof(T);
    char* const tile =
        reinterpret_cast<char*>(&block_shared<RowTile>()) + uintptr_t(source) % kPacketBytes;
    const Peeled<T, int> run(source, rows * classes);
    __syncthreads();  // the previous tile has been read
    PG_NO_UNROLL
    for (int first = threadIdx.x; first < run.packets; first += kLoads * kShortRowThreads) {
      Packet<T> loaded[kLoads];
      PG_UNROLL
      for (int i = 0; i < kLoads; ++i) {
        loaded[i] = load_packet<T>(
            source +
            run.first_of_packet(lesser(first + i * kShortRowThreads, run.packets - 1)) * sizeof(T));
      }
      PG_UNROLL
      for (int i = 0; i < kLoads; ++i) {
        const int packet = first + i * kShortRowThreads;
        if (packet < run.packets)
          store_packet(tile + run.first_of_packet(packet) * sizeof(T), loaded[i]);
      }
    }
    if (int(threadIdx.x) < run.loose) {
      const int offset = run.loose_element(threadIdx.x) * sizeof(T);
      store(tile + offset, load<T>(source + offset));
    }
    __syncthreads();  // this one has been written

    PG_NO_UNROLL
    for (int first_row = 0; first_row < rows; first_row += kShortRowThreads / lanes) {
      const int row = first_row + threadIdx.x / lanes, valid_row = lesser(row, rows - 1);
      const T* const logits = reinterpret_cast<const T*>(tile) + valid_row * classes;
      const int label = problem.label_at(start + valid_row);
      // Rows of even length would all start in the same few banks, so each starts at its own class.
      const int shift = classes % 2 ? 0 : valid_row * lanes % classes;
      const auto rotated = [&](int c) {
        return c + shift < classes ? c + shift : c + shift - classes;
      };
      auto softmax = Softmax<T, kSmooth>::template empty<Real>();
      for (int c = lane; c < classes; c += lanes)
        softmax.max = fmax(softmax.max, Real(logits[rotated(c)]));
      for (int c = lane; c < classes; c += lanes)
        add_logit(softmax, Real(logits[rotated(c)]), problem, rotated(c));
      merge_team(softmax, lanes);
      if (lane == 0 && row < rows)
        finish_position(problem, start + row, label, Real(logits[greater(label, 0)]), softmax,
                        totals);
    }
  }
  store_partial(totals, partials);
}

template <class T, bool kSmooth>
__device__ __forceinline__ Softmax<T, kSmooth> softmax_of_share(const CrossEntropy& problem,
                                                                const char* row, int member,
                                                                int team) {
  using Real = RealOf<T>;
  auto softmax = Softmax<T, kSmooth>::template empty<Real>();
  const auto add_one = [&](int c) {
    const Real logit = load<T>(row + c * problem.logits.class_stride);
    softmax.raise(logit);
    add_logit(softmax, logit, problem, c);
  };
  if (!problem.logits.has_adjacent_classes()) {
    for (int c = member; c < problem.classes; c += team) add_one(c);
    return softmax;
  }
  const Peeled<T, int> run(row, problem.classes);
  PG_NO_UNROLL
  for (int first = member; first < run.packets; first += kLoads * team) {
    // Past the end, the last packet is read again: it may count towards the max, but not the sum.
    Packet<T> loaded[kLoads];
    PG_UNROLL
    for (int i = 0; i < kLoads; ++i)
      loaded[i] = load_packet<T>(
          row + run.first_of_packet(lesser(first + i * team, run.packets - 1)) * sizeof(T));
    Real highest = softmax.max;
    PG_UNROLL
    for (const Packet<T>& packet : loaded) {
      PG_UNROLL
      for (const T logit : packet.at) highest = fmax(highest, Real(logit));
    }
    softmax.raise(highest);
    PG_UNROLL
    for (int i = 0; i < kLoads; ++i) {
      if (first + i * team >= run.packets) continue;
      PG_UNROLL
      for (int j = 0; j < Packet<T>::kSize; ++j)
        add_logit(softmax, Real(loaded[i].at[j]), problem,
                  run.first_of_packet(first + i * team) + j);
    }
  }
  if (member < run.loose) add_one(run.loose_element(member));
  return softmax;
}

// `team` is kWarp or the block's size, so a whole warp or block always takes the same branch.
template <class T, bool kSmooth>
__global__ void __launch_bounds__(kMostThreads)
    forward_long_rows(const __grid_constant__ CrossEntropy problem, Totals* partials, int team) {
  const int member = threadIdx.x % team, teams = blockDim.x / team;
  Totals totals{};
  PG_NO_UNROLL
  for (int64_t position = int64_t{blockIdx.x} * teams + threadIdx.x / team;
       position < problem.positions; position += int64_t{gridDim.x} * teams) {
    const int label = problem.label_at(position);
    const char* const row = problem.logits.rows.at(position);
    const RealOf<T> logit = label_logit<T>(row, problem.logits.class_stride, label);
    Softmax<T, kSmooth> softmax{};
    if (label >= 0) {
      softmax = softmax_of_share<T, kSmooth>(problem, row, member, team);
      merge_team(softmax, team);
    }
    if (member == 0) finish_position(problem, position, label, logit, softmax, totals);
  }
  store_partial(totals, partials);
}

template <class T, bool kSmooth>
Ticket forward_as(const CrossEntropy& problem, Totals* partials, Stream stream,
                  std::vector<Subject> subjects) {
  const auto submit_tiles = [&](auto kernel, int tile, int threads, const auto&... arguments) {
    return submit_forward(kernel, ceil_div(problem.positions, tile), threads, problem, partials,
                          stream, std::move(subjects), arguments...);
  };
  const ClassScores& logits = problem.logits;
  const int64_t row_bytes = int64_t{problem.classes} * sizeof(T);
  if (logits.is_row_major(problem.classes) &&
      row_bytes * (kShortRowThreads / kMostLanesForShortRow) <= kShortRowTileBytes) {
    int lanes = 1;
    while (row_bytes * (kShortRowThreads / lanes) > kShortRowTileBytes) lanes *= 2;
    const int pass = kShortRowThreads / lanes;
    const int tile_rows = pass * lesser<int>(kShortRowTileBytes / (pass * row_bytes), 4);
    return submit_tiles(forward_short_rows<T, kSmooth>, tile_rows, kShortRowThreads, lanes,
                        tile_rows);
  }
  if (problem.classes >= kWarp &&
      (logits.has_adjacent_classes() ||
       (problem.positions < kFewPositions && problem.classes >= 8 * kWarp))) {
    const int threads = problem.classes > kLongestWarpRow && problem.positions < kFewRows
                            ? kMostThreads
                            : kLongRowThreads;
    const int team = problem.classes > kLongestWarpRow ? threads : kWarp;
    return submit_tiles(forward_long_rows<T, kSmooth>, threads / team, threads, team);
  }
  if (has_packet_planes(logits))
    return submit_tiles(forward_planes<T, kSmooth, true>, ThreadPlanes<T, true>::kTile,
                        kPlaneThreads);
  return submit_tiles(forward_planes<T, kSmooth, false>, ThreadPlanes<T, false>::kTile,
                      kPlaneThreads);
}

}  // namespace

Ticket forward(const CrossEntropy& problem, Totals* partials, Stream stream,
               std::vector<Subject> subjects) {
  return visit_variant(problem, [&](auto element, auto smooths) {
    return forward_as<typename decltype(element)::Type, decltype(smooths)::value>(
        problem, partials, stream, std::move(subjects));
  });
}

}  // namespace pg::cuda
