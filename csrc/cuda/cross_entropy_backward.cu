// One launch: reads each logit once more and writes its gradient. A position that is not counted
// gets zeros. The incoming gradient is read on the device, so nothing waits. The last block to
// finish publishes whether the logits still had the forward pass's fingerprint.
#include "cuda/fingerprint.cuh"
#include "cuda/math.cuh"
#include "cuda/planes.cuh"
#include "cuda/verify.cuh"

namespace pg::cuda {
namespace {

constexpr int kRowThreads = 256;
constexpr int kLoads = 4;  // packets or planes in flight for each thread
constexpr int kMostTileRows = 512;
// Of planes. Splitting the classes keeps small images parallel.
constexpr int kClassesPerBlock = 32;

template <class Real>
struct Position {
  SoftmaxGradient<Real, DeviceMath> gradient;
  int label;
  uint32_t key;

  template <bool kSmooth>
  __device__ __forceinline__ Real at(const CrossEntropy& problem, Real logit, int c,
                                     uint32_t& print) const {
    if (label >= 0) print += print_of(logit, key, c);
    const Real value =
        gradient.template at<kSmooth>(logit, c == label, kSmooth ? problem.weight_of<Real>(c) : 0);
    return label >= 0 ? value : 0;
  }
};

template <class Real>
__device__ __forceinline__ Position<Real> make_position(const CrossEntropy& problem,
                                                        int64_t position, int label, Real max,
                                                        Real log_sum, Real upstream) {
  return {SoftmaxGradient<Real, DeviceMath>::of(
              max, magnitude(log_sum), upstream, problem.weight_of<Real>(greater(label, 0)),
              problem.total_weight<Real>(), problem.smoothing<Real>()),
          label, position_key(position)};
}

template <class T, bool kSmooth, bool kPackets>
__global__ void __launch_bounds__(kPlaneThreads, sizeof(T) == 8 ? 3 : 4)
    backward_planes(const __grid_constant__ CrossEntropy problem,
                    const __grid_constant__ ClassScores gradient, int classes_per_block,
                    const __grid_constant__ Receipt receipt) {
  using Real = RealOf<T>;
  using Planes = ThreadPlanes<T, kPackets>;
  constexpr int kPositions = Planes::kPositions, kTile = kPlaneThreads * kPositions;
  const int first_class = blockIdx.y * classes_per_block;
  const int end_class = lesser(first_class + classes_per_block, problem.classes);
  const Real shared_upstream = problem.upstream_at<Real>(0);
  uint32_t print = 0;
  PG_NO_UNROLL
  for (int64_t start = int64_t{blockIdx.x} * kTile; start < problem.positions;
       start += int64_t{gridDim.x} * kTile) {
    const Planes logits(problem.logits, start, problem.positions),
        results(gradient, start, problem.positions);
    // Before the labels, whose first use waits for memory.
    const auto maxima = logits.read_saved(problem.maxima<Real>());
    const auto log_sums = logits.read_saved(problem.log_sums<Real>());
    int labels[kPositions];
    logits.read_labels(problem, labels);
    Real upstream[kPositions];
    PG_UNROLL
    for (Real& value : upstream) value = shared_upstream;
    if (problem.loss.reduction == Reduction::kNone) {
      PG_UNROLL
      for (int i = 0; i < kPositions; ++i)
        upstream[i] = problem.upstream_at<Real>(logits.position(i));
    }
    Position<Real> positions[kPositions];
    PG_UNROLL
    for (int i = 0; i < kPositions; ++i) {
      positions[i] = make_position(problem, logits.position(i), labels[i], maxima.at[i],
                                   log_sums.at[i], upstream[i]);
    }
    for_each_group<kLoads>(first_class, end_class, [&](int first, auto size) {
      constexpr int kSize = decltype(size)::value;
      typename Planes::Values values[kSize];
      PG_UNROLL
      for (int plane = 0; plane < kSize; ++plane) values[plane] = logits.read(first + plane);
      PG_UNROLL
      for (int plane = 0; plane < kSize; ++plane) {
        PG_UNROLL
        for (int i = 0; i < kPositions; ++i) {
          values[plane].at[i] = T(positions[i].template at<kSmooth>(problem, values[plane].at[i],
                                                                    first + plane, print));
        }
        results.write(first + plane, values[plane]);
      }
    });
  }
  hand_in_print(problem, print, receipt);
}

template <class Real>
struct TilePositions {
  Position<Real> at[kMostTileRows];
};

// A tile is flat in both tensors: several whole rows, or a piece of one.
struct RowTiling {
  int rows;     // in a tile
  int pieces;   // of a row
  int classes;  // in a piece
  int64_t tiles;
};

template <class T, bool kSmooth>
__global__ void __launch_bounds__(kRowThreads, sizeof(T) == 8 ? 2 : 4)
    backward_rows(const __grid_constant__ CrossEntropy problem,
                  const __grid_constant__ ClassScores gradient, RowTiling tiling,
                  const __grid_constant__ Receipt receipt) {
  using Real = RealOf<T>;
  constexpr int kSize = Packet<T>::kSize;
  Position<Real>* const positions = block_shared<TilePositions<Real>>().at;
  const int classes = problem.classes;
  uint32_t print = 0;
  PG_NO_UNROLL
  for (int64_t tile = blockIdx.x; tile < tiling.tiles; tile += gridDim.x) {
    const int64_t start = tile / tiling.pieces * tiling.rows;
    const int first_class = tile % tiling.pieces * tiling.classes;
    const int rows = lesser<int64_t>(problem.positions - start, tiling.rows);
    __syncthreads();  // the previous tile's positions have been read
    for (int row = threadIdx.x; row < rows; row += kRowThreads) {
      const int64_t position = start + row;
      const Real max = problem.maxima<Real>()[position],
                 log_sum = problem.log_sums<Real>()[position];
      positions[row] = make_position(problem, position, problem.label_at(position), max, log_sum,
                                     problem.upstream_at<Real>(position));
    }
    __syncthreads();  // this one's have been written

    const char* const source = problem.logits.rows.at(start) + first_class * sizeof(T);
    char* const result = gradient.rows.at(start) + first_class * sizeof(T);
    const Peeled<T, int> run(result, rows * lesser(classes - first_class, tiling.classes));
    const bool source_is_aligned = is_packet_aligned(source + run.head * sizeof(T));
    const bool is_needed = rows > 1 || positions[0].label >= 0;
    PG_NO_UNROLL
    for (int first = threadIdx.x; first < run.packets; first += kLoads * kRowThreads) {
      Packet<T> values[kLoads] = {};
      PG_UNROLL
      for (int i = 0; i < kLoads; ++i) {
        const char* const address =
            source +
            run.first_of_packet(lesser(first + i * kRowThreads, run.packets - 1)) * sizeof(T);
        if (is_needed && source_is_aligned) {
          values[i] = load_packet<T>(address);
        } else if (is_needed) {
          PG_UNROLL
          for (int j = 0; j < kSize; ++j) values[i].at[j] = load<T>(address + j * sizeof(T));
        }
      }
      PG_UNROLL
      for (int i = 0; i < kLoads; ++i) {
        if (first + i * kRowThreads >= run.packets) continue;
        const int index = run.first_of_packet(first + i * kRowThreads);
        int row = rows > 1 ? unsigned(index) / unsigned(classes) : 0;
        int c = first_class + index - row * classes;
        Position<Real> position = positions[row];
        if (c + kSize <= classes) {
          PG_UNROLL
          for (int j = 0; j < kSize; ++j)
            values[i].at[j] =
                T(position.template at<kSmooth>(problem, values[i].at[j], c + j, print));
        } else {
          PG_UNROLL
          for (int j = 0; j < kSize; ++j, ++c) {
            if (c == classes) {
              c = 0;
              position = positions[++row];
            }
            values[i].at[j] = T(position.template at<kSmooth>(problem, values[i].at[j], c, print));
          }
        }
        store_packet(result + index * sizeof(T), values[i]);
      }
    }
    if (int(threadIdx.x) < run.loose) {
      const int index = run.loose_element(threadIdx.x), row = index / classes;
      const Real logit = load<T>(source + index * sizeof(T));
      store(result + index * sizeof(T),
            T(positions[row].template at<kSmooth>(problem, logit,
                                                  first_class + index - row * classes, print)));
    }
  }
  hand_in_print(problem, print, receipt);
}

template <class T, bool kSmooth>
void backward_as(const CrossEntropy& problem, const ClassScores& gradient, Stream stream,
                 const Receipt& receipt) {
  const int classes = problem.classes;
  const bool is_flat = problem.logits.is_row_major(classes) && gradient.is_row_major(classes);
  if (is_flat || (problem.logits.has_adjacent_classes() && gradient.has_adjacent_classes() &&
                  classes >= kRowThreads)) {
    constexpr int kTileElements = 2 * kLoads * kRowThreads * Packet<T>::kSize;
    RowTiling tiling;
    tiling.rows = is_flat ? lesser(greater(kTileElements / classes, 1), kMostTileRows) : 1;
    // A small batch is spread over more blocks.
    tiling.rows = lesser<int64_t>(
        tiling.rows, greater<int64_t>(problem.positions / 256,
                                      ceil_div(kRowThreads * Packet<T>::kSize, classes)));
    tiling.classes = lesser(classes, kTileElements);
    tiling.pieces = ceil_div(classes, tiling.classes);
    tiling.tiles = ceil_div(problem.positions, tiling.rows) * tiling.pieces;
    return launch(backward_rows<T, kSmooth>, grid_for(tiling.tiles, kMostVerifyingBlocks),
                  kRowThreads, stream, problem, gradient, tiling, receipt);
  }
  const int slices =
      lesser<int64_t>(ceil_div(classes, kClassesPerBlock), 65535);  // CUDA's limit on gridDim.y
  const int classes_per_block = ceil_div(classes, slices);
  const auto launch_tiles = [&](auto kernel, int positions_per_thread) {
    const int tile = kPlaneThreads * positions_per_thread;
    const dim3 grid(grid_for(ceil_div(problem.positions, tile), kMostVerifyingBlocks / slices),
                    ceil_div(classes, classes_per_block));
    launch(kernel, grid, kPlaneThreads, stream, problem, gradient, classes_per_block, receipt);
  };
  if (has_packet_planes(problem) && has_packet_planes(gradient)) {
    launch_tiles(backward_planes<T, kSmooth, true>, ThreadPlanes<T, true>::kPositions);
  } else {
    launch_tiles(backward_planes<T, kSmooth, false>, ThreadPlanes<T, false>::kPositions);
  }
}

}  // namespace

Ticket backward(const CrossEntropy& problem, const ClassScores& gradient, Stream stream,
                std::vector<Subject> subjects) {
  return submit(stream, std::move(subjects), [&](const OnDevice&, const Receipt& receipt) {
    visit_variant(problem, [&](auto element, auto smooths) {
      backward_as<typename decltype(element)::Type, decltype(smooths)::value>(problem, gradient,
                                                                              stream, receipt);
    });
  });
}

}  // namespace pg::cuda
