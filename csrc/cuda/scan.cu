// The scan. The hot loop yields one bit. If that is set anywhere, the blocks read the tensor again
// to describe what is wrong.
#include "cuda/packed_test.cuh"
#include "cuda/packet.cuh"
#include "cuda/roll_call.cuh"
#include "cuda/whole_test.cuh"

namespace pg::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kBlocksPerMultiprocessor = 4;
constexpr int kLoads = 4;  // in flight for each thread
constexpr int kTileLoads = kThreads * kLoads;
constexpr int kTileBytes = kTileLoads * kPacketBytes;

template <DType kDType, bool kWholeFloats>
class Tester {
 public:
  static constexpr int kBytes = format_of(kDType).bytes;
  using Bits = Unsigned<kBytes>;

  __device__ __forceinline__ explicit Tester(const Predicate& predicate)
      : test_(predicate), packed_(predicate) {}

  __device__ __forceinline__ uint32_t rejects(Bits bits) const {
    if constexpr (kComparesFloats) {
      return test_.rejects(bits);
    } else {
      return test_.template rejects<kWholeFloats>(bits, format_of(kDType));
    }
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
    return rejected;
  }

  // The elements before the first packet and after the last.
  __device__ __forceinline__ uint32_t rejects_loose(const char* data, int64_t count) const {
    const Peeled<Bits, int64_t> run(data, count);
    return threadIdx.x < run.loose &&
           rejects(load<Bits>(data + run.loose_element(threadIdx.x) * kBytes));
  }

 private:
  static constexpr bool kComparesFloats = kWholeFloats && kBytes <= 4;
  using Float = std::conditional_t<kBytes == 4, float,
                                   std::conditional_t<kDType == DType::kFloat16, Half, BFloat16>>;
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

  std::conditional_t<kComparesFloats, WholeTest<Float>,
                     LaneTest<std::conditional_t<kBytes == 8, uint64_t, uint32_t>>>
      test_;
  PackedTest<kBytes == 1 ? 1 : 2> packed_;
};

__host__ __device__ inline int64_t flat_tiles(int64_t count, int bytes) {
  return ceil_div(count * bytes, kTileBytes);
}

// Out of line, so that its registers do not burden the hot loops. True in the crew's last block.
template <DType kDType>
__device__ __noinline__ bool survey(const Scan& scan, Crew crew, const Receipt& receipt) {
  constexpr Format kFormat = format_of(kDType);
  using Key = std::conditional_t<kFormat.bytes == 8, int64_t, int32_t>;
  Surveyor<Key> surveyor(kFormat, scan.predicate);
  const char* const flat = scan.values.is_flat() ? scan.values.data : nullptr;
  const bool is_in_order = scan.positions.is_flat(1);
  const int64_t count = scan.count;
  PG_NO_UNROLL
  for (int64_t first = crew.member * kTileLoads + threadIdx.x; first < count;
       first += crew.size * kTileLoads) {
    const int inside = lesser<int64_t>(count - first, kTileLoads);
    typename Tally<Key>::Bits bits[kLoads];
    PG_UNROLL
    for (int i = 0; i < kLoads; ++i) {
      const int64_t index = first + lesser(i * kThreads, inside - 1);
      bits[i] =
          load_value_bits(flat ? flat + index * kFormat.bytes : scan.values.at(index), kDType);
    }
    PG_UNROLL
    for (int i = 0; i < kLoads; ++i) {
      const int64_t index = first + i * kThreads;
      if (i * kThreads < inside)
        surveyor.examine(bits[i], [&] { return is_in_order ? index : scan.position(index); });
    }
  }
  return surveyor.hand_in(crew, receipt);
}

// Every thread of the crew calls it. MayBe::has(format) leaves out the dtypes that cannot come.
template <class MayBe>
__device__ __forceinline__ void describe(const Scan& scan, int subject, Crew crew,
                                         const RollCall& roll_call, const Receipt& receipt) {
  const bool is_last = visit_dtype(scan.values.dtype, [&](auto element) {
    constexpr DType kDType = decltype(element)::kDType;
    if constexpr (MayBe::has(format_of(kDType))) return survey<kDType>(scan, crew, receipt);
    return false;
  });
  if (!is_last) return;
  if (threadIdx.x == 0) roll_call.dismiss();
  publish_findings(
      receipt, {Verdict::kRejected, subject}, scan.values.dtype,
      [&](int64_t position) { return scan.values.at(scan.positions.index_of(position)); });
}

// A scan's loop is compiled for a width, or for one float type.
template <DType kDType>
struct Like {
  static PG_INLINE constexpr bool has(Format format) {
    constexpr Format kFormat = format_of(kDType);
    return format.bytes == kFormat.bytes &&
           (!kFormat.is_float() || format.mantissa == kFormat.mantissa);
  }
};

struct AnyFloat {
  static PG_INLINE constexpr bool has(Format format) { return format.is_float(); }
};

template <DType kDType>
__device__ __forceinline__ RollCall::Result finish(const Scan& scan, bool rejected,
                                                   const RollCall& roll_call,
                                                   const Receipt& receipt) {
  const RollCall::Result result = roll_call.finish(__syncthreads_or(rejected) != 0);
  if (result.suspicion) describe<Like<kDType>>(scan, 0, result.crew, roll_call, receipt);
  return result;
}

template <DType kDType, bool kWholeFloats>
__global__ void __launch_bounds__(kThreads, kBlocksPerMultiprocessor)
    scan_flat(const __grid_constant__ Scan scan, const __grid_constant__ Receipt receipt) {
  const RollCall roll_call(receipt);
  const Tester<kDType, kWholeFloats> tester(scan.predicate);
  const uint32_t tiles = flat_tiles(scan.count, tester.kBytes);
  uint32_t rejected = blockIdx.x == 0 && tester.rejects_loose(scan.values.data, scan.count);
  PG_NO_UNROLL
  for (uint32_t tile = blockIdx.x; tile < tiles; tile += gridDim.x) {
    rejected |= tester.rejects_in_tile(scan.values.data, scan.count, tile);
  }
  finish<kDType>(scan, rejected, roll_call, receipt);
}

// Calls visit(index, bits, rejected) for each element. Past the end, the last one comes again.
template <DType kDType, bool kWholeFloats, class Visitor>
__device__ __forceinline__ uint32_t rejects_in_strides(const Scan& scan, Visitor&& visit) {
  using Bits = typename Tester<kDType, kWholeFloats>::Bits;
  const Tester<kDType, kWholeFloats> tester(scan.predicate);
  uint32_t rejected = 0;
  PG_NO_UNROLL
  for (int64_t first = int64_t{blockIdx.x} * kTileLoads; first < scan.count;
       first += int64_t{gridDim.x} * kTileLoads) {
    const auto index = [&](int i) {
      return lesser(first + threadIdx.x + i * kThreads, scan.count - 1);
    };
    Bits bits[kLoads];
    PG_UNROLL
    for (int i = 0; i < kLoads; ++i) bits[i] = load<Bits>(scan.values.at(index(i)));
    PG_UNROLL
    for (int i = 0; i < kLoads; ++i) {
      const uint32_t is_bad = tester.rejects(bits[i]);
      visit(index(i), bits[i], is_bad);
      rejected |= is_bad;
    }
  }
  return rejected;
}

template <DType kDType, bool kWholeFloats>
__global__ void __launch_bounds__(kThreads, kBlocksPerMultiprocessor)
    scan_strided(const __grid_constant__ Scan scan, const __grid_constant__ Receipt receipt) {
  const RollCall roll_call(receipt);
  const uint32_t rejected = rejects_in_strides<kDType, kWholeFloats>(scan, [](auto...) {});
  finish<kDType>(scan, rejected, roll_call, receipt);
}

__global__ void __launch_bounds__(kThreads, kBlocksPerMultiprocessor)
    scan_into_stand_in(const __grid_constant__ Scan scan, StandIn stand_in,
                       const __grid_constant__ Receipt receipt) {
  const RollCall roll_call(receipt);
  const uint32_t rejected = rejects_in_strides<DType::kInt64, false>(
      scan, [&](int64_t index, uint64_t bits, bool is_bad) {
        stand_in.labels[scan.position(index)] = is_bad ? scan.predicate.ignore_bits : bits;
      });
  const RollCall::Result result = finish<DType::kInt64>(scan, rejected, roll_call, receipt);
  if (result.crew.member == 0 && threadIdx.x == 0)
    *stand_in.poison = result.suspicion ? NAN : -0.0f;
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

__device__ __forceinline__ Scan scan_of(const Listed& tensor) {
  Scan scan;
  scan.count = tensor.count();
  scan.values = {tensor.data, tensor.dtype, {1, {scan.count}, {format_of(tensor.dtype).bytes}}};
  scan.predicate = finite_floats(format_of(tensor.dtype));
  scan.first_position = 0;
  for (int dim = 0; dim < Listed::kDims; ++dim) {
    if (dim == 0 || tensor.size[dim] > 1) scan.positions.ndim = dim + 1;
    scan.positions.size[dim] = tensor.size[dim];
    scan.positions.stride[dim] = tensor.position_step[dim];
  }
  return scan;
}

__global__ void __launch_bounds__(kThreads, kBlocksPerMultiprocessor)
    scan_list(const __grid_constant__ List list, const __grid_constant__ Receipt receipt) {
  const RollCall roll_call(receipt);
  // kMaxListed less the index of the first bad tensor, or 0.
  Word& suspicion = block_shared<Word>();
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
      const Tester<kDType, false> tester(finite_floats(format_of(kDType)));
      return tester.rejects_in_tile(tensor.data, tensor.count(), tile_in_tensor) |
             (tile_in_tensor == 0 && tester.rejects_loose(tensor.data, tensor.count()));
    });
    if (rejected) atomicMax(&suspicion, Word(kMaxListed - index));
  }
  __syncthreads();  // every thread has had its say
  const RollCall::Result result = roll_call.finish(suspicion);
  if (!result.suspicion) return;
  const int bad = kMaxListed - result.suspicion;
  describe<AnyFloat>(scan_of(list.tensors[bad]), bad, result.crew, roll_call, receipt);
}

unsigned blocks_for(int64_t tiles, const OnDevice& device) {
  return grid_for(
      tiles, lesser(kBlocksPerMultiprocessor * device.multiprocessors(), RollCall::kMostBlocks));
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

Ticket scan(const Scan& scan, StandIn stand_in, Stream stream, std::vector<Subject> subjects) {
  return submit(stream, std::move(subjects), [&](const OnDevice& device, const Receipt& receipt) {
    launch(scan_into_stand_in, blocks_for(ceil_div(scan.count, kTileLoads), device), kThreads,
           stream, scan, stand_in, receipt);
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
