// How a thread walks (N, C, H, W) scores: it owns a few positions and visits the classes in turn.
#pragma once

#include "core/cross_entropy.h"
#include "cuda/packet.cuh"

namespace pg::cuda {

inline constexpr int kPlaneThreads = 128;

// Whether every 16 bytes of adjacent positions, in every class, are one aligned packet.
inline bool has_packet_planes(const ClassScores& scores) {
  const Layout& layout = scores.rows.layout;
  uint64_t offsets =
      uintptr_t(scores.rows.data) | layout.size[0] * layout.stride[0] | scores.class_stride;
  for (int dim = 1; dim < layout.ndim; ++dim) offsets |= layout.stride[dim];
  return scores.has_adjacent_positions() && offsets % kPacketBytes == 0;
}

// With kPackets a thread's positions are one packet. Without, they lie `width` apart, which
// suits any strides and keeps a warp's scalar loads adjacent.
template <class T, bool kPackets>
class ThreadPlanes {
 public:
  static constexpr int kPositions = kPackets ? Packet<T>::kSize : 4;

  struct Values {
    T at[kPositions];
  };

  __device__ __forceinline__ int place_in_tile(int i) const {
    return kPackets ? member_ * kPositions + i : member_ + i * width_;
  }

  // `width` neighbouring threads share a tile. Positions past the end fall back on valid ones for
  // loads, and are left out of stores.
  __device__ __forceinline__ ThreadPlanes(const ClassScores& scores, int64_t tile_start,
                                          int64_t positions, int width = kPlaneThreads)
      : class_stride_(scores.class_stride),
        in_tile_(lesser<int64_t>(positions - tile_start, width * kPositions)),
        width_(width),
        member_(threadIdx.x % width) {
    PG_UNROLL
    for (int i = 0; i < kRows; ++i)
      rows_[i] = scores.rows.at(tile_start + (is_inside(i) ? place_in_tile(i) : 0));
  }

  __device__ __forceinline__ bool is_inside(int i) const { return place_in_tile(i) < in_tile_; }

  __device__ __forceinline__ Values read(int c) const {
    if constexpr (kPackets) {
      return bit_cast<Values>(load_packet<T>(rows_[0] + c * class_stride_));
    } else {
      Values values;
      PG_UNROLL
      for (int i = 0; i < kRows; ++i) values.at[i] = load<T>(rows_[i] + c * class_stride_);
      return values;
    }
  }

  __device__ __forceinline__ void write(int c, const Values& values) const {
    PG_UNROLL
    for (int i = 0; i < kRows; ++i) {
      if (!is_inside(i)) continue;
      if constexpr (kPackets) {
        store_packet(rows_[0] + c * class_stride_, bit_cast<Packet<T>>(values));
      } else {
        store(rows_[i] + c * class_stride_, values.at[i]);
      }
    }
  }

 private:
  static constexpr int kRows = kPackets ? 1 : kPositions;

  char* rows_[kRows];
  int64_t class_stride_;
  int in_tile_, width_, member_;
};

// The labels of kCount positions. The dtype is switched on once, so the loads go out together.
template <int kCount>
__device__ __forceinline__ void read_labels(const CrossEntropy& problem,
                                            const int64_t (&positions)[kCount],
                                            int (&labels)[kCount]) {
  const char* addresses[kCount];
  PG_UNROLL
  for (int i = 0; i < kCount; ++i) addresses[i] = problem.target.at(positions[i]);
  visit_integer(problem.target.dtype, [&](auto element) {
    PG_UNROLL
    for (int i = 0; i < kCount; ++i) {
      labels[i] = CrossEntropy::classify(load<typename decltype(element)::Type>(addresses[i]),
                                         problem.classes, problem.valid_labels.ignore_mask,
                                         problem.valid_labels.ignore_bits);
    }
  });
}

}  // namespace pg::cuda
