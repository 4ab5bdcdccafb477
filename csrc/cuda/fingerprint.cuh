// A checksum of the logits at counted positions. The forward pass saves it and the backward pass
// compares it, since `.data` can edit logits without autograd's knowledge.
//
// It is a wrapping sum, so any walk gives the same value, at two instructions a logit. Each term
// is a square, so that equal edits in many places do not cancel. An edit of one logit by d units
// in float32's last place goes unseen about once in d times.
#pragma once

#include "core/portable.h"
#include "cuda/platform.cuh"

namespace pg::cuda {

__device__ __forceinline__ uint32_t position_key(int64_t position) {
  return uint32_t(position) * 0x9e3779b1u;
}

__device__ __forceinline__ uint32_t print_of_bits(uint32_t bits, uint32_t position_key, int c) {
  const uint32_t keyed = bits + position_key + c * 0x85ebca6bu;
  return __umulhi(keyed, keyed);
}

__device__ __forceinline__ uint32_t print_of(float logit, uint32_t position_key, int c) {
  return print_of_bits(bit_cast<uint32_t>(logit), position_key, c);
}

__device__ __forceinline__ uint32_t print_of(double logit, uint32_t position_key, int c) {
  const uint64_t bits = bit_cast<uint64_t>(logit);
  return print_of_bits(bits ^ (bits >> 32) * 0xc2b2ae35u, position_key, c);
}

}  // namespace pg::cuda
