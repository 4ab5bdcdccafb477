// Elementwise: each operand is brought into a tile of float or double, unless it already is one.
#include "cpu/simd/convert.h"
#include "cpu/simd/kernels.h"
#include "cpu/simd/math.h"
#include "cpu/simd/tiles.h"

namespace pg::cpu::PG_ISA {
namespace {

constexpr int kTile = 512;
// A term is one long chain. Several vectors are worked on side by side, with no branch or store
// between them, so that the compiler can interleave their chains.
constexpr int kTogether = 4;

// Calls run(constants), where a usual value of the second parameter is known to the compiler.
template <class Term, class Real, class Run>
PG_INLINE auto with_constants(const Pointwise& problem, Run&& run) {
  TermConstants<Real> constants = problem.constants<Real>();
  if constexpr (Term::kUsualSecond != 0 && std::is_same_v<Real, float>) {
    if (constants.parameters[1] == Term::kUsualSecond) {
      constants.parameters[1] = Term::kUsualSecond;
      return run(constants);
    }
  }
  return run(constants);
}

template <class Real>
class TermTile {
  using V = Vector<Real>;

 public:
  static constexpr int kStep = kTogether * kLanes<Real>;

  explicit TermTile(const Pointwise& problem) : problem_(problem) {
    for (int i = 0; i < kTile; ++i) ones_[i] = 1;
  }

  // A last partial step is padded with valid values of weight 0.
  PG_NO_INLINE void read(int64_t begin, int count) {
    const bool partial = count % kStep;
    for (int i = 0; i < 4; ++i) {
      const Operand& operand = problem_.operands[i];
      const Format format = format_of(operand.dtype);
      if (operand.data && operand.is_flat()) {
        for (int line = 0; line < count * format.bytes; line += 64)
          prefetch(operand.at(begin) + line, 2 * kTile * format.bytes);
      }
      if (!partial && !operand.data) {
        values_[i] = ones_;
      } else if (!partial && operand.is_flat() && format.is_float() &&
                 format.bytes == sizeof(Real)) {
        values_[i] = reinterpret_cast<const Real*>(operand.at(begin));
      } else {
        values_[i] = buffers_[i];
        if (partial) memset(buffers_[i] + count / kStep * kStep, 0, kStep * sizeof(Real));
        if (operand.data) {
          read_tile(operand, begin, count, buffers_[i]);
        } else {
          memcpy(buffers_[i], ones_, count * sizeof(Real));
        }
      }
    }
  }

  PG_INLINE TermElement<Real, VectorMath<Real>, V, Vector<Unsigned<sizeof(Real)>>> vector_at(
      int i, const TermConstants<Real>& constants) const {
    return {load<V>(values_[0] + i), load<V>(values_[1] + i), load<V>(values_[2] + i),
            load<V>(values_[3] + i), constants};
  }

  PG_INLINE TermElement<Real, ScalarMath> at(int i) const {
    return {load<Real>(values_[0] + i), load<Real>(values_[1] + i), load<Real>(values_[2] + i),
            load<Real>(values_[3] + i), problem_.constants<Real>()};
  }

 private:
  const Pointwise& problem_;
  const Real* values_[4];
  alignas(64) Real buffers_[4][kTile], ones_[kTile];
};

template <class Real, class Term>
Totals forward(const Pointwise& problem, int64_t begin, int64_t end) {
  using V = Vector<Real>;
  TermTile<Real> tile(problem);
  alignas(64) Real losses[kTile];
  DoubleSum<Real> total;
  double weight = 0;
  uint32_t suspects = 0;
  const Real limit = problem.loss.term_limit<Real>();
  for (; begin < end; begin += kTile) {
    const int count = lesser<int64_t>(end - begin, kTile);
    tile.read(begin, count);
    Vector<IndexOf<Real>> trouble{};
    V counted{};
    with_constants<Term, Real>(problem, [&](TermConstants<Real> constants) PG_LAMBDA {
      for (int first = 0; first < count; first += tile.kStep) {
        V terms[kTogether];
        PG_UNROLL
        for (int k = 0; k < kTogether; ++k) {
          const int i = first + k * kLanes<Real>;
          const auto element = tile.vector_at(i, constants);
          terms[k] = Checked<Term>::loss(element);
          if constexpr (Term::kIgnores)
            counted +=
                lane_numbers<IndexOf<Real>>() < count - i ? Checked<Term>::weight(element) : V{};
        }
        PG_UNROLL
        for (int k = 0; k < kTogether; ++k) {
          trouble |= ~(magnitude(terms[k]) < limit);
          total.add(terms[k]);
          store(losses + first + k * kLanes<Real>, terms[k]);
        }
      }
    });
    if constexpr (Term::kIgnores) weight += sum_lanes<Real>(counted);
    if (any_lane(trouble)) {
      for (int i = 0; i < count; ++i) suspects |= problem.suspects_of<Term>(tile.at(i), losses[i]);
    }
    if (problem.loss.reduction == Reduction::kNone)
      write_tile(problem.loss.values, begin, count, losses);
  }
  return {total.total(), weight, suspects, 0};
}

template <class Real, class Term>
void backward(const Pointwise& problem, const Operand& gradient, int64_t begin, int64_t end) {
  using V = Vector<Real>;
  TermTile<Real> tile(problem);
  alignas(64) Real results[kTile] = {};
  const Real scale = problem.gradient_scale<Real>();
  for (; begin < end; begin += kTile) {
    const int count = lesser<int64_t>(end - begin, kTile);
    tile.read(begin, count);
    read_tile(problem.loss.values, begin, count, results);
    with_constants<Term, Real>(problem, [&](TermConstants<Real> constants) PG_LAMBDA {
      for (int first = 0; first < count; first += tile.kStep) {
        V terms[kTogether];
        PG_UNROLL
        for (int k = 0; k < kTogether; ++k) {
          const int i = first + k * kLanes<Real>;
          terms[k] =
              Checked<Term>::gradient(tile.vector_at(i, constants), load<V>(results + i) * scale);
        }
        PG_UNROLL
        for (int k = 0; k < kTogether; ++k) store(results + first + k * kLanes<Real>, terms[k]);
      }
    });
    write_tile(gradient, begin, count, results);
  }
}

}  // namespace

Totals pointwise_forward(const Pointwise& problem, int64_t begin, int64_t count) {
  return visit_variant(problem, [&](auto real, auto term) {
    return forward<decltype(real), decltype(term)>(problem, begin, begin + count);
  });
}

void pointwise_backward(const Pointwise& problem, const Operand& gradient, int64_t begin,
                        int64_t count) {
  visit_variant(problem, [&](auto real, auto term) {
    backward<decltype(real), decltype(term)>(problem, gradient, begin, begin + count);
  });
}

}  // namespace pg::cpu::PG_ISA
