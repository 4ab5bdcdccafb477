// Elementwise. A thread takes 32 bytes' worth of adjacent terms; operands that are flat and aligned
// move in packets, whatever their dtype.
#include "cuda/loss.cuh"
#include "cuda/packet.cuh"

namespace pg::cuda {
namespace {

constexpr int kThreads = 128;

template <class Real>
struct Chunk {
  static constexpr int kSize = 32 / sizeof(Real);
  Real at[kSize];
};

// kSize adjacent Ts, which the compiler moves with the widest instructions that fit.
template <class T, int kSize>
struct alignas(sizeof(T) * kSize < kPacketBytes ? sizeof(T) * kSize : kPacketBytes) Adjacent {
  T at[kSize];
};

__device__ __forceinline__ bool moves_whole(const Operand& operand, int count, int size) {
  return count == size && operand.is_flat() && is_packet_aligned(operand.data);
}

template <class Real>
__device__ __noinline__ Real read_one(const Operand& operand, int64_t index) {
  return load_real<Real>(operand.at(index), operand.dtype);
}

template <class Real>
__device__ __noinline__ void write_one(const Operand& operand, int64_t index, Real value) {
  store_real(operand.at(index), operand.dtype, value);
}

// Loading and converting are separate steps, so that the loads of several operands go out before
// any conversion waits for one. An absent operand reads as ones; past `count`, the last element
// is repeated.
template <class Real>
class ChunkReader {
  static constexpr int kSize = Chunk<Real>::kSize;

 public:
  __device__ __forceinline__ ChunkReader(const Operand& operand, int64_t first, int count)
      : operand_(operand), first_(first), count_(count) {
    const int bytes = format_of(operand.dtype).bytes;
    is_loaded_ = operand.data && bytes <= int(sizeof(Real)) && moves_whole(operand, count, kSize);
    if (!is_loaded_) return;
    const char* const address = operand.data + first * bytes;
    if (bytes * kSize == 4) {
      load_words<1>(address);
    } else if (bytes * kSize == 8) {
      load_words<2>(address);
    } else if (bytes * kSize == 16) {
      load_words<4>(address);
    } else {
      load_words<8>(address);
    }
  }

  __device__ __forceinline__ Chunk<Real> values() const {
    Chunk<Real> chunk;
    if (is_loaded_) {
      visit_dtype(operand_.dtype, [&](auto element) {
        using T = typename decltype(element)::Type;
        const auto stored = bit_cast<Packed<T>>(words_);
        PG_UNROLL
        for (int i = 0; i < kSize; ++i)
          chunk.at[i] = static_cast<Real>(stored.at[i % Packed<T>::kCount]);
      });
    } else if (!operand_.data || operand_.layout.is_flat(0)) {
      const Real value = operand_.data ? load_real<Real>(operand_.data, operand_.dtype) : 1;
      PG_UNROLL
      for (Real& element : chunk.at) element = value;
    } else {
      // A chunk that lies within one run, as under a broadcast weight, needs its address only once.
      const char* const start = operand_.at(first_);
      const int64_t stride = operand_.layout.stride[0];
      if (first_ % operand_.layout.size[0] + count_ <= operand_.layout.size[0]) {
        visit_dtype(operand_.dtype, [&](auto element) {
          PG_UNROLL
          for (int i = 0; i < kSize; ++i) {
            chunk.at[i] = static_cast<Real>(
                load<typename decltype(element)::Type>(start + lesser(i, count_ - 1) * stride));
          }
        });
      } else {
        PG_UNROLL
        for (int i = 0; i < kSize; ++i)
          chunk.at[i] = read_one<Real>(operand_, first_ + lesser(i, count_ - 1));
      }
    }
    return chunk;
  }

 private:
  template <class T>
  struct Packed {
    static constexpr int kCount = sizeof(Chunk<Real>) / sizeof(T);
    T at[kCount];
  };

  template <int kCount>
  __device__ __forceinline__ void load_words(const char* address) {
    const auto loaded = load<Adjacent<uint32_t, kCount>>(address);
    PG_UNROLL
    for (int i = 0; i < kCount; ++i) words_.at[i] = loaded.at[i];
  }

  const Operand& operand_;
  int64_t first_;
  int count_;
  bool is_loaded_;
  Packed<uint32_t> words_{};
};

template <class Real>
__device__ __forceinline__ void write_chunk(const Operand& operand, int64_t first, int count,
                                            const Chunk<Real>& chunk) {
  constexpr int kSize = Chunk<Real>::kSize;
  if (moves_whole(operand, count, kSize)) {
    visit_float(operand.dtype, [&](auto element) {
      using T = typename decltype(element)::Type;
      Adjacent<T, kSize> stored;
      PG_UNROLL
      for (int i = 0; i < kSize; ++i) stored.at[i] = T(static_cast<RealOf<T>>(chunk.at[i]));
      store(operand.data + first * sizeof(T), stored);
    });
  } else {
    PG_UNROLL
    for (int i = 0; i < kSize; ++i) {
      if (i < count) write_one(operand, first + i, chunk.at[i]);
    }
  }
}

template <class Real>
struct Terms {
  Chunk<Real> input, target, weight, pos_weight;

  __device__ __forceinline__ BinaryTerm<Real, ScalarMath> at(int i) const {
    return {input.at[i], target.at[i], weight.at[i], pos_weight.at[i]};
  }
};

// Calls visit(first, count, terms) for each chunk that falls to this thread.
template <class Real, class Visitor>
__device__ __forceinline__ void for_each_chunk(const BinaryCrossEntropy& problem, Visitor&& visit) {
  constexpr int kSize = Chunk<Real>::kSize;
  PG_NO_UNROLL
  for (int64_t first = (int64_t{blockIdx.x} * kThreads + threadIdx.x) * kSize;
       first < problem.count; first += int64_t{gridDim.x} * kThreads * kSize) {
    const int count = lesser<int64_t>(problem.count - first, kSize);
    const Operand* const operands = problem.operands;
    const ChunkReader<Real> input(operands[0], first, count), target(operands[1], first, count);
    visit(first, count,
          Terms<Real>{input.values(), target.values(),
                      ChunkReader<Real>(operands[2], first, count).values(),
                      ChunkReader<Real>(operands[3], first, count).values()});
  }
}

template <class Real, bool kLogits>
__global__ void __launch_bounds__(kThreads, 4)
    binary_forward(const __grid_constant__ BinaryCrossEntropy problem, Totals* partials) {
  const Real limit = problem.loss.term_limit<Real>();
  Totals totals{};
  for_each_chunk<Real>(problem, [&](int64_t first, int count, const Terms<Real>& terms) {
    Chunk<Real> losses;
    Real sum = 0;
    PG_UNROLL
    for (int i = 0; i < Chunk<Real>::kSize; ++i) {
      const auto term = terms.at(i);
      losses.at[i] = term.template checked_loss<kLogits, Unsigned<sizeof(Real)>, Real>();
      if (!(magnitude(losses.at[i]) < limit))
        totals.suspects |= problem.suspects_of(term, losses.at[i]);
      sum += i < count ? losses.at[i] : 0;
    }
    if (magnitude(sum) < INFINITY) {
      totals.loss += sum;
    } else {  // finite terms may have overflowed together
      PG_UNROLL
      for (int i = 0; i < Chunk<Real>::kSize; ++i) totals.loss += i < count ? losses.at[i] : 0;
    }
    if (problem.loss.reduction == Reduction::kNone)
      write_chunk(problem.loss.values, first, count, losses);
  });
  store_partial(totals, partials);
}

template <class Real, bool kLogits>
__global__ void __launch_bounds__(kThreads, 4)
    binary_backward(const __grid_constant__ BinaryCrossEntropy problem,
                    const __grid_constant__ Operand gradient, Real scale) {
  for_each_chunk<Real>(problem, [&](int64_t first, int count, const Terms<Real>& terms) {
    Chunk<Real> results = ChunkReader<Real>(problem.loss.values, first, count).values();
    PG_UNROLL
    for (int i = 0; i < Chunk<Real>::kSize; ++i) {
      results.at[i] = terms.at(i).template checked_gradient<kLogits, Unsigned<sizeof(Real)>, Real>(
          results.at[i] * scale);
    }
    write_chunk(gradient, first, count, results);
  });
}

template <class Real>
int64_t tiles_of(const BinaryCrossEntropy& problem) {
  return ceil_div(problem.count, kThreads * Chunk<Real>::kSize);
}

}  // namespace

Ticket forward(const BinaryCrossEntropy& problem, Totals* partials, Stream stream,
               std::vector<Subject> subjects) {
  return visit_variant(problem, [&](auto real, auto logits) {
    using Real = decltype(real);
    return submit_forward(binary_forward<Real, decltype(logits)::value>, tiles_of<Real>(problem),
                          kThreads, problem, partials, stream, std::move(subjects));
  });
}

void backward(const BinaryCrossEntropy& problem, const Operand& gradient, Stream stream) {
  const OnDevice on(stream.device);
  visit_variant(problem, [&](auto real, auto logits) {
    using Real = decltype(real);
    launch(binary_backward<Real, decltype(logits)::value>,
           grid_for(tiles_of<Real>(problem), kMaxBackwardBlocks), kThreads, stream, problem,
           gradient, Real(problem.gradient_scale()));
  });
}

}  // namespace pg::cuda
