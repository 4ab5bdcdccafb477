// 32 bytes' worth of adjacent elements, from or to an operand of any dtype and strides. One that is
// flat and aligned moves in packets.
#pragma once

#include "cuda/packet.cuh"

namespace pg::cuda {

template <class Real>
struct Chunk {
  static constexpr int kSize = 32 / sizeof(Real);
  Real at[kSize];
};

__device__ __forceinline__ bool moves_whole(const Operand& operand, int count, int size) {
  return count == size && is_flat_and_aligned(operand);
}

template <class Real>
__device__ __noinline__ Real read_one(const Operand& operand, int64_t index) {
  return load_real<Real>(operand.at(index), operand.dtype);
}

template <class Real>
__device__ __noinline__ void write_one(const Operand& operand, int64_t index, Real value) {
  store_real(operand.at(index), operand.dtype, value);
}

// These two are for a flat, aligned operand of any float dtype.
template <class Real, int kSize>
__device__ __forceinline__ void load_adjacent_floats(const Operand& operand, int64_t first,
                                                     Real (&values)[kSize]) {
  visit_float(operand.dtype, [&](auto element) {
    using T = typename decltype(element)::Type;
    const auto stored = load_adjacent<T, kSize>(operand.data + first * sizeof(T));
    PG_UNROLL
    for (int i = 0; i < kSize; ++i) values[i] = static_cast<Real>(stored.at[i]);
  });
}

template <class Real, int kSize>
__device__ __forceinline__ void store_adjacent(const Operand& operand, int64_t first,
                                               const Real (&values)[kSize]) {
  visit_float(operand.dtype, [&](auto element) {
    using T = typename decltype(element)::Type;
    Adjacent<T, kSize> stored;
    PG_UNROLL
    for (int i = 0; i < kSize; ++i) stored.at[i] = T(static_cast<RealOf<T>>(values[i]));
    store(operand.data + first * sizeof(T), stored);
  });
}

// Loading and converting are separate steps, so that the loads of several operands go out before
// any conversion waits for one. An absent operand reads as ones; past `count`, the last element
// is repeated.
template <class Real>
class ChunkReader {
  static constexpr int kSize = Chunk<Real>::kSize;

 public:
  __device__ __forceinline__ ChunkReader(const Operand& operand, int64_t first, int count)
      : operand_(operand), first_(first), count_(count) {
    const int bytes = format_of(operand.dtype).bytes;
    is_loaded_ = operand.data && bytes <= int(sizeof(Real)) && moves_whole(operand, count, kSize);
    if (!is_loaded_) return;
    const char* const address = operand.data + first * bytes;
    if (bytes * kSize == 4) {
      load_words<1>(address);
    } else if (bytes * kSize == 8) {
      load_words<2>(address);
    } else if (bytes * kSize == 16) {
      load_words<4>(address);
    } else {
      load_words<8>(address);
    }
  }

  __device__ __forceinline__ Chunk<Real> values() const {
    Chunk<Real> chunk;
    if (is_loaded_) {
      visit_dtype(operand_.dtype, [&](auto element) {
        using T = typename decltype(element)::Type;
        const auto stored = bit_cast<Packed<T>>(words_);
        PG_UNROLL
        for (int i = 0; i < kSize; ++i)
          chunk.at[i] = static_cast<Real>(stored.at[i % Packed<T>::kCount]);
      });
    } else if (!operand_.data || operand_.layout.is_flat(0)) {
      const Real value = operand_.data ? load_real<Real>(operand_.data, operand_.dtype) : 1;
      PG_UNROLL
      for (Real& element : chunk.at) element = value;
    } else {
      // A chunk that lies within one run, as under a broadcast weight, needs its address only once.
      const char* const start = operand_.at(first_);
      const int64_t stride = operand_.layout.stride[0];
      if (first_ % operand_.layout.size[0] + count_ <= operand_.layout.size[0]) {
        visit_dtype(operand_.dtype, [&](auto element) {
          PG_UNROLL
          for (int i = 0; i < kSize; ++i) {
            chunk.at[i] = static_cast<Real>(
                load<typename decltype(element)::Type>(start + lesser(i, count_ - 1) * stride));
          }
        });
      } else {
        PG_UNROLL
        for (int i = 0; i < kSize; ++i)
          chunk.at[i] = read_one<Real>(operand_, first_ + lesser(i, count_ - 1));
      }
    }
    return chunk;
  }

 private:
  template <class T>
  struct Packed {
    static constexpr int kCount = sizeof(Chunk<Real>) / sizeof(T);
    T at[kCount];
  };

  template <int kCount>
  __device__ __forceinline__ void load_words(const char* address) {
    const auto loaded = load<Adjacent<uint32_t, kCount>>(address);
    PG_UNROLL
    for (int i = 0; i < kCount; ++i) words_.at[i] = loaded.at[i];
  }

  const Operand& operand_;
  int64_t first_;
  int count_;
  bool is_loaded_;
  Packed<uint32_t> words_{};
};

template <class Real>
__device__ __forceinline__ void write_chunk(const Operand& operand, int64_t first, int count,
                                            const Chunk<Real>& chunk) {
  constexpr int kSize = Chunk<Real>::kSize;
  if (moves_whole(operand, count, kSize)) {
    store_adjacent(operand, first, chunk.at);
  } else {
    PG_UNROLL
    for (int i = 0; i < kSize; ++i) {
      if (i < count) write_one(operand, first + i, chunk.at[i]);
    }
  }
}

}  // namespace pg::cuda
