// From a View to a Scan, and from a Scan's positions back to the view's coordinates. Host only.
#pragma once

#include <algorithm>
#include <utility>
#include <vector>

#include "core/scan.h"
#include "core/view.h"

namespace pg {

inline bool is_broadcast(const View& view, int dim) {
  return view.stride[dim] == 0 && view.shape[dim] > 1;
}

inline Scan make_scan(const View& view, const Predicate& predicate) {
  Scan scan;
  scan.values.data = view.data;
  scan.values.dtype = view.dtype;
  scan.predicate = predicate;
  scan.first_position = 0;
  scan.count = 1;
  int64_t shape[kMaxViewDims], stride[kMaxViewDims], step[kMaxViewDims];
  for (int dim = view.ndim - 1; dim >= 0; --dim) {
    shape[dim] = is_broadcast(view, dim) ? 1 : view.shape[dim];
    stride[dim] = std::abs(view.stride[dim]);
    step[dim] = scan.count;
    if (view.stride[dim] < 0 && shape[dim] > 0) {
      scan.values.data += (shape[dim] - 1) * view.stride[dim];
      scan.first_position += (shape[dim] - 1) * step[dim];
      step[dim] = -step[dim];
    }
    scan.count *= shape[dim];
  }
  const DimOrder order = scan.count ? memory_order(view) : DimOrder{};
  merge_dims(shape, stride, order, format_of(view.dtype).bytes, scan.values.layout);
  merge_dims(shape, step, order, 1, scan.positions);
  return scan;
}

// What a report needs of a tensor, kept because the tensor may be gone when its check finishes.
class Subject {
 public:
  using Coordinates = std::vector<int64_t>;

  int label;  // the caller's number for the tensor
  DType dtype;
  int device;
  Coordinates shape;

  // `scanned` says that positions come from make_scan, which visits broadcast dimensions once.
  Subject(int label, const View& view, bool scanned = true)
      : label(label),
        dtype(view.dtype),
        device(view.device),
        shape(view.shape, view.shape + view.ndim) {
    for (int dim = 0; scanned && dim < view.ndim; ++dim) {
      broadcast_dims_ |= uint64_t{is_broadcast(view, dim)} << dim;
    }
  }

  // How many elements of the view each scanned element stands for.
  int64_t copies() const {
    int64_t count = 1;
    for (size_t dim = 0; dim < shape.size(); ++dim)
      count *= broadcast_dims_ >> dim & 1 ? shape[dim] : 1;
    return count;
  }

  Coordinates coordinates(int64_t position, int64_t copy) const {
    Coordinates result(shape.size());
    for (size_t dim = shape.size(); dim-- > 0;) {
      int64_t& index = broadcast_dims_ >> dim & 1 ? copy : position;
      result[dim] = index % shape[dim];
      index /= shape[dim];
    }
    return result;
  }

  std::vector<std::pair<Coordinates, uint64_t>> first_offenders(const Findings& findings) const {
    std::vector<std::pair<Coordinates, uint64_t>> result;
    for (int i = 0; i < findings.offender_count; ++i) {
      for (int64_t copy = 0; copy < lesser<int64_t>(copies(), kMaxOffenders); ++copy) {
        result.emplace_back(coordinates(findings.offenders[i].position, copy),
                            findings.offenders[i].bits);
      }
    }
    std::sort(result.begin(), result.end());
    result.resize(lesser<size_t>(result.size(), kMaxOffenders));
    return result;
  }

 private:
  uint64_t broadcast_dims_ = 0;
};

struct Failure {
  Outcome outcome;
  Subject subject;
};

}  // namespace pg
