// The special function unit, as wrong as the PTX manual allows it to be. Like the card's, its
// error depends on the argument alone, and is zero where the result is a power of two.
#include <cfloat>
#include <cmath>

#include "core/portable.h"
#include "cuda/platform.cuh"

namespace {

// A whole number in [-most, most].
int noise(float x, int most) {
  const uint32_t spread = pg::bit_cast<uint32_t>(x) * 0x9e3779b1u;
  return int(((spread ^ spread >> 15) * 0x85ebca6bu >> 8) % (2 * most + 1)) - most;
}

float flushed_and_off(double exact, int ulps) {
  const float rounded = exact;
  if (std::abs(rounded) < FLT_MIN) return std::copysign(0.0f, rounded);
  const uint32_t bits = pg::bit_cast<uint32_t>(rounded);
  const bool is_exact = !std::isfinite(rounded) || (rounded == exact && bits << 9 == 0);
  return is_exact ? rounded : pg::bit_cast<float>(bits + ulps);
}

}  // namespace

float pg::cuda::rough_exp2(float x) { return flushed_and_off(std::exp2(double{x}), noise(x, 2)); }

float pg::cuda::rough_reciprocal(float x) { return flushed_and_off(1 / double{x}, noise(x, 1)); }

// Within 2^-22: absolutely between 1/2 and 2, and relatively elsewhere.
float pg::cuda::rough_log2(float x) {
  const double exact = std::log2(double{x});
  if (exact == std::floor(exact)) return exact;
  const double error = noise(x, 96) * 0x1p-29;  // the rounding to float adds the rest
  return exact + error * std::fmax(std::abs(exact), 1);
}
