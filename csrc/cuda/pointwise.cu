// Elementwise, in two pairs of kernels:
//
//   pointwise_*_flat  flat, aligned operands of the usual dtypes, with weights that are one number
//   pointwise_*       any dtypes, strides and weights, which are looked at inside the loop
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
using OneElement = TermElement<Real, DeviceMath>;

// A packet of Input and as many Targets. A Target of uint8_t also stands for bool.
template <class Input, class Target>
class FlatTerms {
 public:
  static constexpr int kSize = Packet<Input>::kSize;

  __device__ __forceinline__ explicit FlatTerms(const Pointwise& problem)
      : problem_(problem),
        weight_(read_weight(problem.operands[Pointwise::kWeight])),
        extra_(read_weight(problem.operands[Pointwise::kExtra])),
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
        OneElement<float> terms[kSize];
        PG_UNROLL
        for (int j = 0; j < kSize; ++j)
          terms[j] = {inputs[i].at[j], value_of(targets[i].at[j]), weight_, extra_,
                      problem_.float_constants};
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

  const Pointwise& problem_;
  float weight_, extra_;
  uint32_t most_in_byte_;
};

// Term by term: for the few after the last packet, and for a thread that has met trouble.
template <class Term>
__device__ __noinline__ Totals forward_slowly(const Pointwise& problem, int64_t first, int count) {
  Totals totals{};
  PG_NO_UNROLL
  for (int64_t index = first; index < first + count; ++index) {
    const OneElement<float> term = problem.element_at<float, DeviceMath>(index);
    const float loss = Checked<Term>::loss(term);
    totals = totals +
             Totals{loss, Checked<Term>::weight(term), problem.suspects_of<Term>(term, loss), 0};
    if (problem.loss.reduction == Reduction::kNone) write_one(problem.loss.values, index, loss);
  }
  return totals;
}

template <class Input, class Target, class Term>
__global__ void __launch_bounds__(kFlatThreads, kFlatBlocksPerMultiprocessor)
    pointwise_forward_flat(const __grid_constant__ Pointwise problem, Partials* partials,
                           float limit) {
  const FlatTerms<Input, Target> flat(problem);
  constexpr int kSize = FlatTerms<Input, Target>::kSize;
  Totals totals{};
  bool met_trouble = false;
  flat.for_each_packet([&](int64_t first, const OneElement<float>(&terms)[kSize]) {
    float losses[kSize], sum = 0, counted = 0;
    PG_UNROLL
    for (int i = 0; i < kSize; ++i) {
      losses[i] = Checked<Term>::valid_loss(terms[i]);
      met_trouble |= bool(Checked<Term>::is_invalid(terms[i]));
      sum += losses[i];
      if constexpr (Term::kIgnores) counted += Checked<Term>::weight(terms[i]);
    }
    met_trouble |= !(magnitude(sum) < INFINITY);
    totals.loss += sum;
    if constexpr (Term::kIgnores) totals.weight += counted;
    if (problem.loss.reduction != Reduction::kNone) return;
    store_adjacent(problem.loss.values, first, losses);
    PG_UNROLL
    for (const float loss : losses) met_trouble |= magnitude(loss) >= limit;
  });
  if (met_trouble) {  // a call inside the hot loop would cost it registers
    totals = {};
    flat.for_each_packet([&](int64_t first, const auto&) {
      totals = totals + forward_slowly<Term>(problem, first, kSize);
    });
  }
  if (const int64_t index = flat.loose_element(); index >= 0)
    totals = totals + forward_slowly<Term>(problem, index, 1);
  store_partial(totals, partials);
}

template <class Term>
__device__ __noinline__ void backward_slowly(const Pointwise& problem, const Operand& gradient,
                                             int64_t index, float scale) {
  const float upstream = read_one<float>(problem.loss.values, index) * scale;
  write_one(gradient, index,
            Checked<Term>::gradient(problem.element_at<float, DeviceMath>(index), upstream));
}

template <class Input, class Target, class Term>
__global__ void __launch_bounds__(kFlatThreads, kFlatBlocksPerMultiprocessor)
    pointwise_backward_flat(const __grid_constant__ Pointwise problem,
                            const __grid_constant__ Operand gradient) {
  const float scale = problem.gradient_scale<float>();
  const FlatTerms<Input, Target> flat(problem);
  constexpr int kSize = FlatTerms<Input, Target>::kSize;
  const Operand& upstream = problem.loss.values;
  const float shared_upstream = load_float<float>(upstream.data, upstream.dtype);
  flat.for_each_packet([&](int64_t first, const OneElement<float>(&terms)[kSize]) {
    float upstreams[kSize];
    PG_UNROLL
    for (float& value : upstreams) value = shared_upstream;
    if (upstream.layout.stride[0] != 0) load_adjacent_floats(upstream, first, upstreams);
    Packet<Input> results;
    PG_UNROLL
    for (int i = 0; i < kSize; ++i)
      results.at[i] = Input(Checked<Term>::gradient(terms[i], upstreams[i] * scale));
    store_packet(gradient.data + first * sizeof(Input), results);
  });
  if (const int64_t index = flat.loose_element(); index >= 0)
    backward_slowly<Term>(problem, gradient, index, scale);
}

template <class Real>
struct Chunks {
  Chunk<Real> input, target, weight, extra;
  const TermConstants<Real>& constants;

  __device__ __forceinline__ OneElement<Real> at(int i) const {
    return {input.at[i], target.at[i], weight.at[i], extra.at[i], constants};
  }
};

// Calls visit(first, count, terms) for each chunk that falls to this thread.
template <class Real, class Visitor>
__device__ __forceinline__ void for_each_chunk(const Pointwise& problem, Visitor&& visit) {
  constexpr int kSize = Chunk<Real>::kSize;
  PG_NO_UNROLL
  for (int64_t first = (int64_t{blockIdx.x} * kThreads + threadIdx.x) * kSize;
       first < problem.count; first += int64_t{gridDim.x} * kThreads * kSize) {
    const int count = lesser<int64_t>(problem.count - first, kSize);
    const Operand* const operands = problem.operands;
    const ChunkReader<Real> input(operands[0], first, count), target(operands[1], first, count);
    visit(first, count,
          Chunks<Real>{input.values(), target.values(),
                       ChunkReader<Real>(operands[2], first, count).values(),
                       ChunkReader<Real>(operands[3], first, count).values(),
                       problem.constants<Real>()});
  }
}

template <class Real, class Term>
__global__ void __launch_bounds__(kThreads, 4)
    pointwise_forward(const __grid_constant__ Pointwise problem, Partials* partials) {
  const Real limit = problem.loss.term_limit<Real>();
  Totals totals{};
  for_each_chunk<Real>(problem, [&](int64_t first, int count, const Chunks<Real>& terms) {
    Chunk<Real> losses;
    Real sum = 0, counted = 0;
    PG_UNROLL
    for (int i = 0; i < Chunk<Real>::kSize; ++i) {
      const auto term = terms.at(i);
      losses.at[i] = Checked<Term>::loss(term);
      if (!(magnitude(losses.at[i]) < limit))
        totals.suspects |= problem.suspects_of<Term>(term, losses.at[i]);
      sum += i < count ? losses.at[i] : 0;
      if constexpr (Term::kIgnores) counted += i < count ? Checked<Term>::weight(term) : 0;
    }
    if constexpr (Term::kIgnores) totals.weight += counted;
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

template <class Real, class Term>
__global__ void __launch_bounds__(kThreads, 4)
    pointwise_backward(const __grid_constant__ Pointwise problem,
                       const __grid_constant__ Operand gradient) {
  const Real scale = problem.gradient_scale<Real>();
  for_each_chunk<Real>(problem, [&](int64_t first, int count, const Chunks<Real>& terms) {
    Chunk<Real> results = ChunkReader<Real>(problem.loss.values, first, count).values();
    PG_UNROLL
    for (int i = 0; i < Chunk<Real>::kSize; ++i) {
      results.at[i] = Checked<Term>::gradient(terms.at(i), results.at[i] * scale);
    }
    write_chunk(gradient, first, count, results);
  });
}

template <class Real>
int64_t tiles_of(const Pointwise& problem) {
  return ceil_div(problem.count, kThreads * Chunk<Real>::kSize);
}

bool is_one_number(const Operand& operand) { return !operand.data || operand.layout.is_flat(0); }

// Calls visit(Input{}, Target{}, Term{}, tiles) if the flat kernels serve the problem.
template <class Visitor>
bool visit_flat(const Pointwise& problem, Visitor&& visit) {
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
        return visit_term(problem.term, [&](auto term) {
          if constexpr (!decltype(term)::kTakesIds) visit(Input{}, target, term, tiles);
          return !decltype(term)::kTakesIds;
        });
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

Ticket forward(const Pointwise& problem, Partials* partials, Stream stream,
               std::vector<Subject> subjects) {
  Ticket ticket = 0;
  const auto submit_flat = [&](auto input, auto target, auto term, int64_t tiles) {
    ticket =
        submit_forward(pointwise_forward_flat<decltype(input), decltype(target), decltype(term)>,
                       tiles, kFlatThreads, problem, partials, stream, std::move(subjects),
                       problem.loss.term_limit<float>());
  };
  if (visit_flat(problem, submit_flat)) return ticket;
  return visit_variant(problem, [&](auto real, auto term) {
    using Real = decltype(real);
    return submit_forward(pointwise_forward<Real, decltype(term)>, tiles_of<Real>(problem),
                          kThreads, problem, partials, stream, std::move(subjects));
  });
}

void backward(const Pointwise& problem, const Operand& gradient, Stream stream) {
  const OnDevice on(stream.device);
  const auto launch_flat = [&](auto input, auto target, auto term, int64_t tiles) {
    launch(pointwise_backward_flat<decltype(input), decltype(target), decltype(term)>,
           grid_for(tiles, kMostFlatBackwardBlocks), kFlatThreads, stream, problem, gradient);
  };
  const bool is_like_input =
      gradient.dtype == problem.operands[0].dtype && is_flat_and_aligned(gradient);
  if (is_like_input && visit_flat(problem, launch_flat)) return;
  visit_variant(problem, [&](auto real, auto term) {
    using Real = decltype(real);
    launch(pointwise_backward<Real, decltype(term)>,
           grid_for(tiles_of<Real>(problem), kMostBackwardBlocks), kThreads, stream, problem,
           gradient);
  });
}

}  // namespace pg::cuda
