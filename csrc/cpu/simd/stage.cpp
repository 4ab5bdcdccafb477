#include "cpu/simd/stage.h"

namespace pg::cpu::PG_ISA {
namespace {

template <int kSize = kPlanes, class Visitor>
PG_INLINE void visit_size(int size, Visitor&& visit) {
  if constexpr (kSize > 1) {
    if (size < kSize) return visit_size<kSize / 2>(size, visit);
  }
  visit(std::integral_constant<int, kSize>{});
}

// Calls copy(i, row, bytes) with constant sizes, on one position or on several that are adjacent.
// Pieces may overlap.
template <int kBytes, class Copy>
PG_INLINE void for_each_piece(const ClassScores& scores, int64_t begin, int count, Copy&& copy) {
  constexpr int kTogether = 16 / kBytes;
  const int64_t step = scores.rows.layout.stride[0];
  char* const data = scores.rows.data;
  scores.rows.layout.for_each_run(
      begin, count, [&](int64_t offset, int done, int length) PG_LAMBDA {
        if (step != kBytes || length < kTogether) {
          for (int i = 0; i < length; ++i) copy(done + i, data + offset + i * step, kBytes);
          return;
        }
        for (int next = 0; next < length; next += kTogether) {
          const int i = lesser(next, length - kTogether);
          copy(done + i, data + offset + i * kBytes, kTogether * kBytes);
        }
      });
}

}  // namespace

// With a constant row length, the compiler turns these two into vector shuffles.
template <int kBytes>
template <int kSize>
PG_NO_INLINE void Stage<kBytes>::split(const Bits* __restrict rows, int count) {
  for (int64_t i = 0; i < count; ++i) {
    PG_UNROLL
    for (int plane = 0; plane < kSize; ++plane)
      planes_[plane][i] = load<Bits>(rows + i * kSize + plane);
  }
}

template <int kBytes>
template <int kSize>
PG_NO_INLINE void Stage<kBytes>::join(Bits* __restrict rows, int count) const {
  for (int64_t i = 0; i < count; ++i) {
    PG_UNROLL
    for (int plane = 0; plane < kSize; ++plane) store(rows + i * kSize + plane, planes_[plane][i]);
  }
}

template <int kBytes>
Planes Stage<kBytes>::fill(const ClassScores& scores, int first_class, int size, int64_t begin,
                           int count) {
  const int64_t stride = scores.class_stride, first = first_class * stride;
  visit_size(size, [&](auto known) PG_LAMBDA {
    constexpr int kSize = decltype(known)::value;
    for (int plane = 0; plane < kSize; ++plane) memset(&planes_[plane][count], 0, 64);
    if (scores.is_row_major(kSize)) {
      split<kSize>(reinterpret_cast<Bits*>(scores.rows.at(begin) + first), count);
    } else if (scores.has_adjacent_classes()) {
      for_each_row(scores, begin, count, [&](int i, const char* row) PG_LAMBDA {
        memcpy(rows_ + i * kSize, row + first, kSize * kBytes);
      });
      split<kSize>(rows_, count);
    } else {
      for_each_piece<kBytes>(scores, begin, count,
                             [&](int i, const char* row, size_t bytes) PG_LAMBDA {
                               PG_UNROLL
                               for (int plane = 0; plane < kSize; ++plane)
                                 memcpy(&planes_[plane][i], row + first + plane * stride, bytes);
                             });
    }
  });
  return {reinterpret_cast<char*>(planes_), sizeof(planes_[0])};
}

template <int kBytes>
void Stage<kBytes>::drain(const ClassScores& scores, int first_class, int size, int64_t begin,
                          int count) {
  const int64_t stride = scores.class_stride, first = first_class * stride;
  visit_size(size, [&](auto known) PG_LAMBDA {
    constexpr int kSize = decltype(known)::value;
    if (scores.is_row_major(kSize)) {
      join<kSize>(reinterpret_cast<Bits*>(scores.rows.at(begin) + first), count);
    } else if (scores.has_adjacent_classes()) {
      join<kSize>(rows_, count);
      for_each_row(scores, begin, count, [&](int i, char* row) PG_LAMBDA {
        memcpy(row + first, rows_ + i * kSize, kSize * kBytes);
      });
    } else {
      for_each_piece<kBytes>(scores, begin, count, [&](int i, char* row, size_t bytes) PG_LAMBDA {
        PG_UNROLL
        for (int plane = 0; plane < kSize; ++plane)
          memcpy(row + first + plane * stride, &planes_[plane][i], bytes);
      });
    }
  });
}

template class Stage<2>;
template class Stage<4>;
template class Stage<8>;

}  // namespace pg::cpu::PG_ISA
