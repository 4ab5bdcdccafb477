// Sixteen bytes: what one thread moves in one instruction.
#pragma once

#include "core/layout.h"
#include "cuda/platform.cuh"

namespace pg::cuda {

inline constexpr int kPacketBytes = 16;

template <class T>
struct alignas(kPacketBytes) Packet {
  static constexpr int kSize = kPacketBytes / sizeof(T);
  T at[kSize];
};

// kSize adjacent Ts, which the compiler moves with the widest instructions that fit.
template <class T, int kSize>
struct alignas(sizeof(T) * kSize < kPacketBytes ? sizeof(T) * kSize : kPacketBytes) Adjacent {
  T at[kSize];
};

PG_INLINE bool is_packet_aligned(const void* address) {
  return uintptr_t(address) % kPacketBytes == 0;
}

PG_INLINE bool is_flat_and_aligned(const Operand& operand) {
  return operand.is_flat() && is_packet_aligned(operand.data);
}

// Through words, since the compiler would load narrow Ts one by one.
template <class T, int kSize>
__device__ __forceinline__ Adjacent<T, kSize> load_adjacent(const void* address) {
  constexpr int kBytes = sizeof(T) * kSize;
  using Words = Adjacent < Unsigned<kBytes<4 ? kBytes : 4>, (kBytes + 3) / 4>;
  return bit_cast<Adjacent<T, kSize>>(load<Words>(address));
}

template <class T>
__device__ __forceinline__ Packet<T> load_packet(const char* address) {
  return bit_cast<Packet<T>>(__ldg(reinterpret_cast<const uint4*>(address)));
}

// To global memory. The compiler may split a plain assignment into four stores.
template <class T>
__device__ __forceinline__ void store_packet(char* address, const Packet<T>& packet) {
  __stwb(reinterpret_cast<uint4*>(address), bit_cast<uint4>(packet));
}

// A run of T as an unaligned head, whole packets, and a tail.
template <class T, class Index>
struct Peeled {
  Index head, packets, loose;  // `loose` counts the head and the tail

  __device__ __forceinline__ Peeled(const char* data, Index count)
      : head(lesser<Index>(-uintptr_t(data) % kPacketBytes / sizeof(T), count)),
        packets((count - head) / Packet<T>::kSize),
        loose(count - packets * Packet<T>::kSize) {}

  __device__ __forceinline__ Index first_of_packet(Index packet) const {
    return head + packet * Packet<T>::kSize;
  }
  __device__ __forceinline__ Index loose_element(Index i) const {
    return i < head ? i : i + packets * Packet<T>::kSize;
  }
};

}  // namespace pg::cuda
