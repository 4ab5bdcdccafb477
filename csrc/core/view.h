// A tensor as its owner describes it, and how that becomes an Operand. Host only.
#pragma once

#include <cstdlib>
#include <stdexcept>

#include "core/layout.h"

namespace pg {

inline constexpr int kMaxViewDims = 64;
inline constexpr int kHost = -1;

struct View {
  char* data;
  DType dtype;
  int device;  // a CUDA ordinal, or kHost
  int ndim;
  int64_t shape[kMaxViewDims];
  int64_t stride[kMaxViewDims];  // bytes

  int64_t numel() const {
    int64_t count = 1;
    for (int dim = 0; dim < ndim; ++dim) count *= shape[dim];
    return count;
  }
};

// Thrown for a tensor that only a contiguous copy would let the kernels walk.
struct TooManyDims : std::runtime_error {
  TooManyDims() : std::runtime_error("more than 12 dimensions remain after merging") {}
};

// Dimensions of a view, innermost first.
struct DimOrder {
  int count = 0;
  int dim[kMaxViewDims];
};

inline DimOrder row_major_order(const View& view, int without_dim = -1) {
  DimOrder order;
  for (int dim = view.ndim - 1; dim >= 0; --dim) {
    if (dim != without_dim) order.dim[order.count++] = dim;
  }
  return order;
}

// The order in which any dense tensor, however permuted, is one flat run.
inline DimOrder memory_order(const View& view) {
  DimOrder order;
  for (int dim = view.ndim - 1; dim >= 0; --dim) {
    int place = order.count++;
    for (; place > 0 && std::abs(view.stride[order.dim[place - 1]]) > std::abs(view.stride[dim]);
         --place) {
      order.dim[place] = order.dim[place - 1];
    }
    order.dim[place] = dim;
  }
  return order;
}

// `lone_stride` is the stride given to a single element, so that it counts as flat.
inline void merge_dims(const int64_t* shape, const int64_t* stride, const DimOrder& order,
                       int64_t lone_stride, Layout& layout) {
  int last = 0;
  layout.size[0] = 1;
  layout.stride[0] = lone_stride;
  for (int i = 0; i < order.count; ++i) {
    const int dim = order.dim[i];
    if (shape[dim] == 1) continue;
    if (layout.size[last] != 1) {
      if (stride[dim] == layout.size[last] * layout.stride[last]) {
        layout.size[last] *= shape[dim];
        continue;
      }
      if (++last == kMaxDims) throw TooManyDims();
    }
    layout.size[last] = shape[dim];
    layout.stride[last] = stride[dim];
  }
  layout.ndim = last + 1;
}

inline Operand make_operand(const View& view, const DimOrder& order) {
  Operand operand;
  operand.data = view.data;
  operand.dtype = view.dtype;
  merge_dims(view.shape, view.stride, order, format_of(view.dtype).bytes, operand.layout);
  return operand;
}

}  // namespace pg
