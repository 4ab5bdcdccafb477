// Reductions in a fixed order, so that results repeat bit for bit.
#pragma once

#include "core/portable.h"
#include "cuda/platform.cuh"

namespace pg::cuda {

inline constexpr int kWarp = 32;

template <class T, class Shuffle>
__device__ __forceinline__ T shuffle_words(const T& value, Shuffle shuffle) {
  struct Words {
    uint32_t at[sizeof(T) / 4];
  };
  Words words = bit_cast<Words>(value);
  PG_UNROLL
  for (uint32_t& word : words.at) word = shuffle(word);
  return bit_cast<T>(words);
}

template <class T>
__device__ __forceinline__ T shuffle_xor(T value, int distance) {
  return shuffle_words(value,
                       [=](uint32_t word) { return __shfl_xor_sync(0xffffffffu, word, distance); });
}

// The next lane's value. The last lane gets its own.
template <class T>
__device__ __forceinline__ T shuffle_down(const T& value) {
  return shuffle_words(value, [](uint32_t word) { return __shfl_down_sync(0xffffffffu, word, 1); });
}

template <class T>
struct WarpResults {
  T at[kWarp];
};

// Combines the values of a team: `size` neighbouring lanes (a power of two), or the whole block.
// Every thread of the warp, or of the block, must call it. Every thread gets its team's answer.
template <class T, class Combine>
__device__ __forceinline__ T reduce_team(T value, int size, Combine combine) {
  PG_NO_UNROLL
  for (int distance = lesser(size, kWarp) / 2; distance > 0; distance /= 2)
    value = combine(value, shuffle_xor(value, distance));
  if (size <= kWarp) return value;
  T* const results = block_shared<WarpResults<T>>().at;
  __syncthreads();  // the previous call's readers are done
  if (threadIdx.x % kWarp == 0) results[threadIdx.x / kWarp] = value;
  __syncthreads();  // every warp's result is there
  value = results[0];
  PG_NO_UNROLL
  for (int warp = 1; warp < size / kWarp; ++warp) value = combine(value, results[warp]);
  return value;
}

template <class T>
__device__ __forceinline__ T sum_team(T value, int size) {
  return reduce_team(value, size, [](const T& a, const T& b) { return a + b; });
}

}  // namespace pg::cuda
