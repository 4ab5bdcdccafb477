// The scan. The hot loop yields one bit; the last block to finish publishes "clean", or reads the
// tensor again to describe what is wrong.
#include "cuda/packed_test.cuh"
#include "cuda/packet.cuh"
#include "cuda/report.cuh"

namespace pg::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kBlocksPerMultiprocessor = 4;
constexpr int kLoads = 4;  // in flight for each thread
constexpr int kTileLoads = kThreads * kLoads;
constexpr int kTileBytes = kTileLoads * kPacketBytes;

// One for each slot. They start as zeros, and the last block leaves them so.
struct Arrivals {
  unsigned blocks;
  unsigned suspicion;  // kMaxListed less the index of the first bad tensor, or 0
};
__device__ Arrivals arrivals[kRingSlots + kGraphSlots];

template <DType kDType, bool kWholeFloats>
class Tester {
 public:
  static constexpr int kBytes = format_of(kDType).bytes;
  using Bits = Unsigned<kBytes>;

  __device__ __forceinline__ explicit Tester(const Predicate& predicate)
      : test_(predicate), packed_(predicate) {}

  __device__ __forceinline__ uint32_t rejects(Bits bits) const {
    return test_.template rejects<kWholeFloats>(bits, format_of(kDType));
  }

  // One tile of a flat run. A thread past the end reads the last packet again instead of branching.
  __device__ __forceinline__ uint32_t rejects_in_tile(const char* data, int64_t count,
                                                      int64_t tile) const {
    const Peeled<Bits, int64_t> run(data, count);
    uint32_t rejected = 0;
    if (const int packets = lesser<int64_t>(run.packets - tile * kTileLoads, kTileLoads);
        packets > 0) {
      const char* const first = data + run.first_of_packet(tile * kTileLoads) * kBytes;
      uint32_t words[kWords];
      PG_UNROLL
      for (int i = 0; i < kLoads; ++i) {
        const auto packet = load_packet<uint32_t>(
            first + lesser<int>(threadIdx.x + i * kThreads, packets - 1) * kPacketBytes);
        PG_UNROLL
        for (int j = 0; j < 4; ++j) words[4 * i + j] = packet.at[j];
      }
      rejected = kBytes < 4 && !kWholeFloats && packed_.applies() ? packed_.rejects(words)
                                                                  : rejects_one_by_one(words);
    }
    if (tile == 0 && threadIdx.x < run.loose)
      rejected |= rejects(load<Bits>(data + run.loose_element(threadIdx.x) * kBytes));
    return rejected;
  }

 private:
  static constexpr int kWords = kLoads * kPacketBytes / 4;

  __device__ __forceinline__ uint32_t rejects_one_by_one(const uint32_t (&words)[kWords]) const {
    uint32_t rejected = 0;
    PG_UNROLL
    for (int i = 0; i < kWords * 4 / kBytes; ++i) {
      if constexpr (kBytes == 8) {
        rejected |= rejects(words[2 * i] | uint64_t{words[2 * i + 1]} << 32);
      } else {
        rejected |= rejects(words[i * kBytes / 4] >> i * kBytes % 4 * 8);
      }
    }
    return rejected;
  }

  LaneTest<std::conditional_t<kBytes == 8, uint64_t, uint32_t>> test_;
  PackedTest<kBytes == 1 ? 1 : 2> packed_;
};

__host__ __device__ inline int64_t flat_tiles(int64_t count, int bytes) {
  return ceil_div(count * bytes, kTileBytes);
}

struct Election {
  bool is_last;
  unsigned suspicion;
};

// Every thread calls it, with its block's suspicion. Only the last block learns the whole grid's.
__device__ __forceinline__ Election elect_last_block(const Receipt& receipt, unsigned suspicion) {
  if (gridDim.x == 1) return {true, suspicion};
  Election& election = block_shared<Election>();
  if (threadIdx.x == 0) {
    Arrivals& mine = arrivals[receipt.index];
    if (suspicion) {
      atomicMax(&mine.suspicion, suspicion);
      __threadfence();  // the suspicion is in place before this block counts as arrived
    }
    election.is_last = atomicInc(&mine.blocks, gridDim.x - 1) == gridDim.x - 1;
    if (election.is_last) {
      __threadfence();  // and is read only after the last arrival
      election.suspicion = atomicExch(&mine.suspicion, 0);
    }
  }
  __syncthreads();  // thread 0 has written the election
  return election;
}

// Out of line, so that its registers and stack do not burden the hot loops.
__device__ __noinline__ void describe(const Scan& scan, int subject, const Receipt& receipt) {
  const DType dtype = scan.values.dtype;
  Findings findings;
  findings.clear();
  for (int64_t first = threadIdx.x; first < scan.count; first += kLoads * kThreads) {
    uint64_t bits[kLoads];
    PG_UNROLL
    for (int i = 0; i < kLoads; ++i)
      bits[i] =
          load_value_bits(scan.values.at(lesser(first + i * kThreads, scan.count - 1)), dtype);
    PG_NO_UNROLL
    for (int i = 0; i < kLoads && first + i * kThreads < scan.count; ++i) {
      if (findings.tally(bits[i], dtype, scan.predicate))
        findings.locate({scan.position(first + i * kThreads), bits[i]});
    }
  }
  merge_and_publish(receipt, {Verdict::kRejected, subject}, findings);
}

// Every thread calls it. It returns the first bad tensor's index to the block that must describe
// it, and -1 to all others.
__device__ __forceinline__ int finish(const Receipt& receipt, unsigned suspicion) {
  const Election election = elect_last_block(receipt, suspicion);
  if (!election.is_last) return -1;
  if (election.suspicion) return kMaxListed - election.suspicion;
  if (threadIdx.x == 0) publish(receipt, {Verdict::kClean, 0}, nullptr);
  return -1;
}

template <DType kDType, bool kWholeFloats>
__global__ void __launch_bounds__(kThreads, kBlocksPerMultiprocessor)
    scan_flat(const __grid_constant__ Scan scan, const __grid_constant__ Receipt receipt) {
  const Tester<kDType, kWholeFloats> tester(scan.predicate);
  uint32_t rejected = 0;
  PG_NO_UNROLL
  for (int64_t tile = blockIdx.x; tile < flat_tiles(scan.count, tester.kBytes); tile += gridDim.x) {
    rejected |= tester.rejects_in_tile(scan.values.data, scan.count, tile);
  }
  if (finish(receipt, __syncthreads_or(rejected != 0) ? kMaxListed : 0) >= 0)
    describe(scan, 0, receipt);
}

template <DType kDType, bool kWholeFloats>
__global__ void __launch_bounds__(kThreads, kBlocksPerMultiprocessor)
    scan_strided(const __grid_constant__ Scan scan, const __grid_constant__ Receipt receipt) {
  using Bits = typename Tester<kDType, kWholeFloats>::Bits;
  const Tester<kDType, kWholeFloats> tester(scan.predicate);
  uint32_t rejected = 0;
  PG_NO_UNROLL
  for (int64_t first = int64_t{blockIdx.x} * kTileLoads; first < scan.count;
       first += int64_t{gridDim.x} * kTileLoads) {
    Bits bits[kLoads];
    PG_UNROLL
    for (int i = 0; i < kLoads; ++i)
      bits[i] =
          load<Bits>(scan.values.at(lesser(first + threadIdx.x + i * kThreads, scan.count - 1)));
    PG_UNROLL
    for (const Bits element : bits) rejected |= tester.rejects(element);
  }
  if (finish(receipt, __syncthreads_or(rejected != 0) ? kMaxListed : 0) >= 0)
    describe(scan, 0, receipt);
}

// A flat Scan for finiteness, small enough that many fit in one launch's arguments.
struct Listed {
  static constexpr int kDims = 3;  // enough for channels-last

  char* data;
  uint32_t size[kDims], position_step[kDims];
  uint32_t end_tile;  // in the whole list
  DType dtype;

  __device__ __forceinline__ int64_t count() const { return int64_t{size[0]} * size[1] * size[2]; }
};

struct List {
  Listed tensors[kMaxListed];
  int count;
};
static_assert(sizeof(List) + sizeof(Receipt) <= 4096, "CUDA's limit on kernel arguments");

__device__ __noinline__ void describe_listed(const Listed& tensor, int subject,
                                             const Receipt& receipt) {
  Scan scan;
  scan.count = tensor.count();
  scan.values = {tensor.data, tensor.dtype, {1, {scan.count}, {format_of(tensor.dtype).bytes}}};
  scan.predicate = finite_floats(format_of(tensor.dtype));
  scan.first_position = 0;
  scan.positions.ndim = Listed::kDims;
  for (int dim = 0; dim < Listed::kDims; ++dim) {
    scan.positions.size[dim] = tensor.size[dim];
    scan.positions.stride[dim] = tensor.position_step[dim];
  }
  describe(scan, subject, receipt);
}

__global__ void __launch_bounds__(kThreads, kBlocksPerMultiprocessor)
    scan_list(const __grid_constant__ List list, const __grid_constant__ Receipt receipt) {
  unsigned& suspicion = block_shared<unsigned>();
  if (threadIdx.x == 0) suspicion = 0;
  __syncthreads();  // it is zero before anyone raises it
  int index = 0;
  PG_NO_UNROLL
  for (uint32_t tile = blockIdx.x; tile < list.tensors[list.count - 1].end_tile;
       tile += gridDim.x) {
    while (tile >= list.tensors[index].end_tile) ++index;
    const Listed& tensor = list.tensors[index];
    const uint32_t tile_in_tensor = tile - (index ? list.tensors[index - 1].end_tile : 0);
    const uint32_t rejected = visit_float(tensor.dtype, [&](auto element) {
      constexpr DType kDType = decltype(element)::kDType;
      return Tester<kDType, false>(finite_floats(format_of(kDType)))
          .rejects_in_tile(tensor.data, tensor.count(), tile_in_tensor);
    });
    if (rejected) atomicMax(&suspicion, unsigned(kMaxListed - index));
  }
  __syncthreads();  // every thread has had its say
  if (const int bad = finish(receipt, suspicion); bad >= 0)
    describe_listed(list.tensors[bad], bad, receipt);
}

unsigned blocks_for(int64_t tiles, const OnDevice& device) {
  return grid_for(tiles, kBlocksPerMultiprocessor * device.multiprocessors());
}

}  // namespace

Ticket scan(const Scan& scan, Stream stream, std::vector<Subject> subjects) {
  const bool is_flat = scan.values.is_flat();
  const auto kernel =
      visit_test(scan.values.dtype, scan.predicate.whole_floats, [&](auto element, auto whole) {
        constexpr DType kDType = decltype(element)::kDType;
        return is_flat ? scan_flat<kDType, decltype(whole)::value>
                       : scan_strided<kDType, decltype(whole)::value>;
      });
  const int64_t tiles = is_flat ? flat_tiles(scan.count, format_of(scan.values.dtype).bytes)
                                : ceil_div(scan.count, kTileLoads);
  return submit(stream, std::move(subjects), [&](const OnDevice& device, const Receipt& receipt) {
    launch(kernel, blocks_for(tiles, device), kThreads, stream, scan, receipt);
  });
}

bool is_listable(const Scan& scan) {
  return scan.values.is_flat() && scan.count <= UINT32_MAX &&
         scan.positions.ndim <= Listed::kDims && scan.first_position == 0;
}

Ticket scan_finite_list(const std::vector<Scan>& scans, Stream stream,
                        std::vector<Subject> subjects) {
  List list{};
  uint32_t tiles = 0;
  for (const Scan& scan : scans) {
    tiles += flat_tiles(scan.count, format_of(scan.values.dtype).bytes);
    Listed& tensor =
        list.tensors[list.count++] = {scan.values.data, {1, 1, 1}, {}, tiles, scan.values.dtype};
    std::copy_n(scan.positions.size, scan.positions.ndim, tensor.size);
    std::copy_n(scan.positions.stride, scan.positions.ndim, tensor.position_step);
  }
  return submit(stream, std::move(subjects), [&](const OnDevice& device, const Receipt& receipt) {
    launch(scan_list, blocks_for(tiles, device), kThreads, stream, list, receipt);
  });
}

}  // namespace pg::cuda
