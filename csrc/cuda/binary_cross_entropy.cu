// Elementwise, in two pairs of kernels:
//
//   binary_*_flat  flat, aligned operands of the usual dtypes, with weights that are one number
//   binary_*       any dtypes, strides and weights, which are looked at inside the loop
#include "cuda/chunks.cuh"
#include "cuda/loss.cuh"

namespace pg::cuda {
namespace {

constexpr int kThreads = 128;
constexpr int kFlatThreads = 256, kFlatBlocksPerMultiprocessor = 4;
constexpr int kFlatLoads = 2;  // packets of the input in flight for each thread
constexpr int kMostBackwardBlocks = 1 << 20;
constexpr int kMostFlatBackwardBlocks = 1 << 14;  // so that a block's set-up serves many tiles

template <class Real>
using Term = BinaryTerm<Real, DeviceMath>;

// A packet of Input and as many Targets. A Target of uint8_t also stands for bool.
template <class Input, class Target>
class FlatTerms {
 public:
  static constexpr int kSize = Packet<Input>::kSize;

  __device__ __forceinline__ explicit FlatTerms(const BinaryCrossEntropy& problem)
      : problem_(problem),
        weight_(read_weight(problem.operands[BinaryCrossEntropy::kWeight])),
        pos_weight_(read_weight(problem.operands[BinaryCrossEntropy::kPosWeight])),
        slack_(problem.slack),
        most_in_byte_(problem.operands[1].dtype == DType::kBool ? 1 : 255) {}

  // Calls visit(first, terms) for each whole packet that falls to this thread.
  template <class Visitor>
  __device__ __forceinline__ void for_each_packet(Visitor&& visit) const {
    constexpr int kTile = kFlatLoads * kFlatThreads;
    const int64_t packets = problem_.count / kSize;
    PG_NO_UNROLL
    for (int64_t packet = int64_t{blockIdx.x} * kTile + threadIdx.x; packet < packets;
         packet += int64_t{gridDim.x} * kTile) {
      const int inside = lesser<int64_t>(packets - packet, kTile);
      Packet<Input> inputs[kFlatLoads];
      Adjacent<Target, kSize> targets[kFlatLoads];
      PG_UNROLL
      for (int i = 0; i < kFlatLoads; ++i) {
        const int64_t first = (packet + (i ? lesser(i * kFlatThreads, inside - 1) : 0)) * kSize;
        inputs[i] = load_packet<Input>(problem_.operands[0].data + first * sizeof(Input));
        targets[i] =
            load_adjacent<Target, kSize>(problem_.operands[1].data + first * sizeof(Target));
      }
      PG_UNROLL
      for (int i = 0; i < kFlatLoads; ++i) {
        if (i > 0 && i * kFlatThreads >= inside) continue;
        Term<float> terms[kSize];
        PG_UNROLL
        for (int j = 0; j < kSize; ++j)
          terms[j] = {inputs[i].at[j], value_of(targets[i].at[j]), weight_, pos_weight_, slack_};
        visit((packet + i * kFlatThreads) * kSize, terms);
      }
    }
  }

  // The one element after the last whole packet that falls to this thread, or -1.
  __device__ __forceinline__ int64_t loose_element() const {
    const int64_t index = problem_.count / kSize * kSize + threadIdx.x;
    return blockIdx.x == 0 && index < problem_.count ? index : -1;
  }

 private:
  static __device__ __forceinline__ float read_weight(const Operand& weight) {
    return weight.data ? read_one<float>(weight, 0) : 1;
  }

  __device__ __forceinline__ float value_of(Target target) const {
    if constexpr (std::is_same_v<Target, uint8_t>) {
      return lesser<uint32_t>(target, most_in_byte_);
    } else {
      return target;
    }
  }

  const BinaryCrossEntropy& problem_;
  float weight_, pos_weight_, slack_;
  uint32_t most_in_byte_;
};

// Term by term: for the few after the last packet, and for a thread that has met trouble.
template <bool kLogits>
__device__ __noinline__ Totals forward_slowly(const BinaryCrossEntropy& problem, int64_t first,
                                              int count) {
  Totals totals{};
  PG_NO_UNROLL
  for (int64_t index = first; index < first + count; ++index) {
    const Term<float> term = problem.term_at<float, DeviceMath>(index);
    const float loss = term.checked_loss<kLogits>();
    totals = totals + Totals{loss, 0, problem.suspects_of(term, loss), 0};
    if (problem.loss.reduction == Reduction::kNone) write_one(problem.loss.values, index, loss);
  }
  return totals;
}

template <class Input, class Target, bool kLogits>
__global__ void __launch_bounds__(kFlatThreads, kFlatBlocksPerMultiprocessor)
    binary_forward_flat(const __grid_constant__ BinaryCrossEntropy problem, Partials* partials,
                        float limit) {
  const FlatTerms<Input, Target> flat(problem);
  constexpr int kSize = FlatTerms<Input, Target>::kSize;
  Totals totals{};
  bool met_trouble = false;
  flat.for_each_packet([&](int64_t first, const Term<float>(&terms)[kSize]) {
    float losses[kSize], sum = 0;
    PG_UNROLL
    for (int i = 0; i < kSize; ++i) {
      losses[i] = terms[i].template loss<kLogits>();
      met_trouble |= bool(terms[i].template is_invalid<kLogits>());
      sum += losses[i];
    }
    met_trouble |= !(magnitude(sum) < INFINITY);
    totals.loss += sum;
    if (problem.loss.reduction != Reduction::kNone) return;
    store_adjacent(problem.loss.values, first, losses);
    PG_UNROLL
    for (const float loss : losses) met_trouble |= magnitude(loss) >= limit;
  });
  if (met_trouble) {  // a call inside the hot loop would cost it registers
    totals = {};
    flat.for_each_packet([&](int64_t first, const auto&) {
      totals = totals + forward_slowly<kLogits>(problem, first, kSize);
    });
  }
  if (const int64_t index = flat.loose_element(); index >= 0)
    totals = totals + forward_slowly<kLogits>(problem, index, 1);
  store_partial(totals, partials);
}

template <bool kLogits>
__device__ __noinline__ void backward_slowly(const BinaryCrossEntropy& problem,
                                             const Operand& gradient, int64_t index, float scale) {
  const float upstream = read_one<float>(problem.loss.values, index) * scale;
  write_one(gradient, index,
            problem.term_at<float, DeviceMath>(index).checked_gradient<kLogits>(upstream));
}

template <class Input, class Target, bool kLogits>
__global__ void __launch_bounds__(kFlatThreads, kFlatBlocksPerMultiprocessor)
    binary_backward_flat(const __grid_constant__ BinaryCrossEntropy problem,
                         const __grid_constant__ Operand gradient, float scale) {
  const FlatTerms<Input, Target> flat(problem);
  constexpr int kSize = FlatTerms<Input, Target>::kSize;
  const Operand& upstream = problem.loss.values;
  const float shared_upstream = load_float<float>(upstream.data, upstream.dtype);
  flat.for_each_packet([&](int64_t first, const Term<float>(&terms)[kSize]) {
    float upstreams[kSize];
    PG_UNROLL
    for (float& value : upstreams) value = shared_upstream;
    if (upstream.layout.stride[0] != 0) load_adjacent_floats(upstream, first, upstreams);
    Packet<Input> results;
    PG_UNROLL
    for (int i = 0; i < kSize; ++i)
      results.at[i] = Input(terms[i].template checked_gradient<kLogits>(upstreams[i] * scale));
    store_packet(gradient.data + first * sizeof(Input), results);
  });
  if (const int64_t index = flat.loose_element(); index >= 0)
    backward_slowly<kLogits>(problem, gradient, index, scale);
}

template <class Real>
struct Terms {
  Chunk<Real> input, target, weight, pos_weight;
  Real slack;

  __device__ __forceinline__ Term<Real> at(int i) const {
    return {input.at[i], target.at[i], weight.at[i], pos_weight.at[i], slack};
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
                      ChunkReader<Real>(operands[3], first, count).values(), Real(problem.slack)});
  }
}

template <class Real, bool kLogits>
__global__ void __launch_bounds__(kThreads, 4)
    binary_forward(const __grid_constant__ BinaryCrossEntropy problem, Partials* partials) {
  const Real limit = problem.loss.term_limit<Real>();
  Totals totals{};
  for_each_chunk<Real>(problem, [&](int64_t first, int count, const Terms<Real>& terms) {
    Chunk<Real> losses;
    Real sum = 0;
    PG_UNROLL
    for (int i = 0; i < Chunk<Real>::kSize; ++i) {
      const auto term = terms.at(i);
      losses.at[i] = term.template checked_loss<kLogits>();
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
      results.at[i] = terms.at(i).template checked_gradient<kLogits>(results.at[i] * scale);
    }
    write_chunk(gradient, first, count, results);
  });
}

template <class Real>
int64_t tiles_of(const BinaryCrossEntropy& problem) {
  return ceil_div(problem.count, kThreads * Chunk<Real>::kSize);
}

bool is_one_number(const Operand& operand) { return !operand.data || operand.layout.is_flat(0); }

// Calls visit(Input{}, Target{}, from_logits, tiles) if the flat kernels serve the problem.
template <class Visitor>
bool visit_flat(const BinaryCrossEntropy& problem, Visitor&& visit) {
  const Operand *const operands = problem.operands, &loss = problem.loss.values;
  if (problem.in_double || !is_flat_and_aligned(operands[0]) || !is_flat_and_aligned(operands[1]) ||
      !is_one_number(operands[2]) || !is_one_number(operands[3]) ||
      !(is_one_number(loss) || is_flat_and_aligned(loss))) {
    return false;
  }
  return visit_float(operands[0].dtype, [&](auto element) {
    using Input = typename decltype(element)::Type;
    if constexpr (!std::is_same_v<Input, double>) {
      const auto with = [&](auto target) {
        const int64_t tiles =
            ceil_div(problem.count, kFlatLoads * kFlatThreads * Packet<Input>::kSize);
        problem.from_logits ? visit(Input{}, target, std::true_type{}, tiles)
                            : visit(Input{}, target, std::false_type{}, tiles);
        return true;
      };
      const DType target = operands[1].dtype;
      if (target == operands[0].dtype) return with(Input{});
      if (target == DType::kFloat32) return with(float{});
      if (target == DType::kUInt8 || target == DType::kBool) return with(uint8_t{});
    }
    return false;
  });
}

}  // namespace

Ticket forward(const BinaryCrossEntropy& problem, Partials* partials, Stream stream,
               std::vector<Subject> subjects) {
  Ticket ticket = 0;
  const auto submit_flat = [&](auto input, auto target, auto logits, int64_t tiles) {
    ticket = submit_forward(
        binary_forward_flat<decltype(input), decltype(target), decltype(logits)::value>, tiles,
        kFlatThreads, problem, partials, stream, std::move(subjects),
        problem.loss.term_limit<float>());
  };
  if (visit_flat(problem, submit_flat)) return ticket;
  return visit_variant(problem, [&](auto real, auto logits) {
    using Real = decltype(real);
    return submit_forward(binary_forward<Real, decltype(logits)::value>, tiles_of<Real>(problem),
                          kThreads, problem, partials, stream, std::move(subjects));
  });
}

void backward(const BinaryCrossEntropy& problem, const Operand& gradient, Stream stream) {
  const OnDevice on(stream.device);
  const auto launch_flat = [&](auto input, auto target, auto logits, int64_t tiles) {
    launch(binary_backward_flat<decltype(input), decltype(target), decltype(logits)::value>,
           grid_for(tiles, kMostFlatBackwardBlocks), kFlatThreads, stream, problem, gradient,
           float(problem.gradient_scale()));
  };
  const bool is_like_input =
      gradient.dtype == problem.operands[0].dtype && is_flat_and_aligned(gradient);
  if (is_like_input && visit_flat(problem, launch_flat)) return;
  visit_variant(problem, [&](auto real, auto logits) {
    using Real = decltype(real);
    launch(binary_backward<Real, decltype(logits)::value>,
           grid_for(tiles_of<Real>(problem), kMostBackwardBlocks), kThreads, stream, problem,
           gradient, Real(problem.gradient_scale()));
  });
}

}  // namespace pg::cuda
