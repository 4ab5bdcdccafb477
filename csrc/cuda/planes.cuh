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

// The same of what the forward pass saves.
inline bool has_packet_planes(const CrossEntropy& problem) {
  return has_packet_planes(problem.logits) && is_packet_aligned(problem.saved);
}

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
    for (int i = 0; i < kCount; ++i)
      labels[i] = problem.classify(load<typename decltype(element)::Type>(addresses[i]));
  });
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
        tile_start_(tile_start),
        in_tile_(lesser<int64_t>(positions - tile_start, width * kPositions)),
        width_(width),
        member_(threadIdx.x % width) {
    PG_UNROLL
    for (int i = 0; i < kRows; ++i) rows_[i] = scores.rows.at(position(i));
  }

  __device__ __forceinline__ bool is_inside(int i) const {
    return place_in_tile(kPackets ? 0 : i) < in_tile_;
  }

  __device__ __forceinline__ int64_t position(int i) const {
    const int owner = kPackets ? 0 : i;  // a packet falls back as a whole
    return tile_start_ + (is_inside(owner) ? place_in_tile(owner) : 0) + (i - owner);
  }

  // A position past the end is ignored.
  __device__ __forceinline__ void read_labels(const CrossEntropy& problem,
                                              int (&labels)[kPositions]) const {
    if (kPackets && is_flat_and_aligned(problem.target)) {
      visit_integer(problem.target.dtype, [&](auto element) {
        using Label = typename decltype(element)::Type;
        const auto stored =
            load_adjacent<Label, kPositions>(problem.target.data + position(0) * sizeof(Label));
        PG_UNROLL
        for (int i = 0; i < kPositions; ++i) labels[i] = problem.classify(stored.at[i]);
      });
    } else {
      int64_t positions[kPositions];
      PG_UNROLL
      for (int i = 0; i < kPositions; ++i) positions[i] = position(i);
      cuda::read_labels(problem, positions, labels);
    }
    PG_UNROLL
    for (int i = 0; i < kPositions; ++i) labels[i] = is_inside(i) ? labels[i] : kIgnoredLabel;
  }

  // From an array with one value for each position.
  template <class Real>
  __device__ __forceinline__ Adjacent<Real, kPositions> read_saved(const Real* saved) const {
    if constexpr (kPackets) {
      return load_adjacent<Real, kPositions>(saved + position(0));
    } else {
      Adjacent<Real, kPositions> values;
      PG_UNROLL
      for (int i = 0; i < kPositions; ++i) values.at[i] = saved[position(i)];
      return values;
    }
  }

  template <class Real>
  __device__ __forceinline__ void write_saved(Real* saved,
                                              const Adjacent<Real, kPositions>& values) const {
    if constexpr (kPackets) {
      struct Packets {
        Packet<Real> at[kPositions / Packet<Real>::kSize];
      };
      char* address = reinterpret_cast<char*>(saved + position(0));
      PG_UNROLL
      for (const Packet<Real>& packet : bit_cast<Packets>(values).at) {
        if (is_inside(0)) store_packet(address, packet);
        address += kPacketBytes;
      }
    } else {
      PG_UNROLL
      for (int i = 0; i < kPositions; ++i) {
        if (is_inside(i)) saved[position(i)] = values.at[i];
      }
    }
  }

  __device__ __forceinline__ T read_one(int i, int c) const {
    return load<T>((kPackets ? rows_[0] + i * sizeof(T) : rows_[i % kRows]) + c * class_stride_);
  }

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
  int64_t class_stride_, tile_start_;
  int in_tile_, width_, member_;
};

}  // namespace pg::cuda
