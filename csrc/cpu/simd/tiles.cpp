// Layouts and dtypes are handled apart, so that each conversion is compiled once, as a flat loop.
#include "cpu/simd/tiles.h"

#include "core/segmentation.h"
#include "cpu/simd/convert.h"
#include "cpu/strided.h"

namespace pg::cpu::PG_ISA {
namespace {

constexpr int kPiece = 1024;  // elements that are copied to adjacent memory at a time

// Calls convert(elements, length, results) on pieces of adjacent elements.
template <class Out, class Convert>
PG_INLINE void read_pieces(const Operand& operand, int64_t begin, int count, Out* tile,
                           Convert&& convert) {
  const bool repeats = has_long_runs(operand, 0);
  if (repeats || has_long_runs(operand, format_of(operand.dtype).bytes)) {
    return operand.layout.for_each_run(
        begin, count, [&](int64_t offset, int64_t done, int length) PG_LAMBDA {
          Out* const results = tile + done;
          convert(operand.data + offset, repeats ? 1 : length, results);
          const Out first = *results;
          for (int i = 0; repeats && i < length; ++i) results[i] = first;
        });
  }
  alignas(64) char piece[kPiece * sizeof(double)];
  for (int done = 0; done < count; done += kPiece) {
    const int length = lesser(count - done, kPiece);
    gather(operand, begin + done, length, piece);
    convert(piece, length, tile + done);
  }
}

template <class Real>
PG_NO_INLINE void to_reals(DType dtype, const char* elements, int64_t count,
                           Real* __restrict reals) {
  visit_dtype(dtype, [&](auto element) PG_LAMBDA {
    using T = typename decltype(element)::Type;
    int64_t i = 0;
    if constexpr (sizeof(T) == 2 && !std::is_integral_v<T> && std::is_same_v<Real, float>) {
      for (; i + kLanes<float> <= count; i += kLanes<float>)
        store(reals + i, load_vector<T>(elements + i * sizeof(T)));
    }
    for (; i < count; ++i) reals[i] = static_cast<Real>(load<T>(elements + i * sizeof(T)));
  });
}

template <class Real>
PG_NO_INLINE void from_reals(DType dtype, const Real* __restrict reals, int64_t count,
                             char* elements) {
  visit_float(dtype, [&](auto element) PG_LAMBDA {
    using T = typename decltype(element)::Type;
    int64_t i = 0;
    if constexpr (std::is_same_v<RealOf<T>, Real>) {
      for (; i + kLanes<Real> <= count; i += kLanes<Real>)
        store_vector<T>(elements + i * sizeof(T), load_vector<Real>(reals + i));
    }
    for (; i < count; ++i) store(elements + i * sizeof(T), T(static_cast<RealOf<T>>(reals[i])));
  });
}

PG_NO_INLINE void to_labels(DType dtype, const char* elements, int64_t count, const LabelRule& rule,
                            int32_t* __restrict labels) {
  const Predicate valid = rule.valid;  // copies that no store can alias
  const int classes = rule.classes;
  const double ignored = rule.ignored_value;
  visit_dtype(dtype, [&](auto element) PG_LAMBDA {
    using T = typename decltype(element)::Type;
    for (int64_t i = 0; i < count; ++i)
      labels[i] =
          Segmentation::classify(load<T>(elements + i * sizeof(T)), classes, valid, ignored);
  });
}

}  // namespace

template <class Real>
void read_tile(const Operand& operand, int64_t begin, int count, Real* tile) {
  read_pieces(operand, begin, count, tile, [&](const char* elements, int length, Real* reals) {
    to_reals(operand.dtype, elements, length, reals);
  });
}

template <class Real>
void write_tile(const Operand& operand, int64_t begin, int count, const Real* tile) {
  if (has_long_runs(operand, format_of(operand.dtype).bytes)) {
    return operand.layout.for_each_run(begin, count, [&](int64_t offset, int64_t done, int length) {
      from_reals(operand.dtype, tile + done, length, operand.data + offset);
    });
  }
  alignas(64) char piece[kPiece * sizeof(double)];
  for (int done = 0; done < count; done += kPiece) {
    const int length = lesser(count - done, kPiece);
    from_reals(operand.dtype, tile + done, length, piece);
    scatter(operand, begin + done, length, piece);
  }
}

void read_labels(const Operand& target, int64_t begin, int count, const LabelRule& rule,
                 int32_t* labels) {
  read_pieces(target, begin, count, labels, [&](const char* elements, int length, int32_t* some) {
    to_labels(target.dtype, elements, length, rule, some);
  });
}

template void read_tile(const Operand&, int64_t, int, float*);
template void read_tile(const Operand&, int64_t, int, double*);
template void write_tile(const Operand&, int64_t, int, const float*);
template void write_tile(const Operand&, int64_t, int, const double*);

}  // namespace pg::cpu::PG_ISA
