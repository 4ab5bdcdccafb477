// Where the elements of a strided tensor are, for one order of visiting them.
#pragma once

#include "core/dtype.h"

namespace pg {

inline constexpr int kMaxDims = 12;  // after merging; bounded by the size of kernel arguments

// Dimensions run from the innermost outwards, and neighbours that form one run are merged.
struct Layout {
  int ndim;
  int64_t size[kMaxDims];
  int64_t stride[kMaxDims];

  PG_INLINE int64_t offset(int64_t index) const {
    int64_t total = 0;
    int dim = 0;
    PG_NO_UNROLL
    for (; dim < ndim - 1; ++dim) {
      const int64_t outer = divide_nonnegative(index, size[dim]);
      total += (index - outer * size[dim]) * stride[dim];
      index = outer;
    }
    return total + index * stride[dim];
  }

  // The inverse of offset(), for offsets that are positions. A broadcast dimension gets index 0.
  PG_INLINE int64_t index_of(int64_t offset) const {
    int64_t index = 0;
    PG_NO_UNROLL
    for (int dim = ndim - 1; dim >= 0; --dim)
      index =
          index * size[dim] + (size[dim] > 1 && stride[dim] ? offset / stride[dim] % size[dim] : 0);
    return index;
  }

  PG_INLINE bool is_flat(int64_t step) const { return ndim == 1 && stride[0] == step; }

  // Whether neighbours in memory are in different rows, as in a transposed tensor.
  PG_INLINE bool is_crossed() const { return ndim > 1 && stride[1] != 0 && stride[1] < stride[0]; }

  // Calls visit(offset, done, length) for each piece of [begin, begin + count) that lies along the
  // innermost dimension; `done` elements came before it. The visitor is inlined once.
  template <class Visitor>
  PG_INLINE void for_each_run(int64_t begin, int64_t count, Visitor&& visit) const {
    int64_t column = begin, row = 0, row_start = 0;
    if (ndim > 1) {
      column = begin % size[0];
      row = begin / size[0] % size[1];
      row_start = offset(begin - column);
    }
    for (int64_t done = 0; done < count; column = 0) {
      const int64_t length = ndim > 1 ? lesser(size[0] - column, count - done) : count;
      visit(row_start + column * stride[0], done, length);
      if ((done += length) == count) return;
      row_start += stride[1];
      if (++row == size[1]) {
        row = 0;
        row_start = offset(begin + done);
      }
    }
  }
};

// A tensor as a kernel sees it. Strides are in bytes.
struct Operand {
  char* data;
  DType dtype;
  Layout layout;

  PG_INLINE char* at(int64_t index) const { return data + layout.offset(index); }
  PG_INLINE bool is_flat() const { return layout.is_flat(format_of(dtype).bytes); }
};

}  // namespace pg
