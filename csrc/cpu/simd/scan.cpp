// Tests elements a vector at a time, ORing the verdicts so that the loop has no branch.
#include "cpu/simd/kernels.h"
#include "cpu/simd/vector.h"

namespace pg::cpu::PG_ISA {
namespace {

constexpr int kAheadBytes = 4096;  // the hardware's own prefetching stops at each page's end

// ORs verdicts(bits) over the elements. Some are visited twice.
template <class Bits, class Verdicts>
PG_INLINE bool any_verdict(const Scan& scan, int64_t begin, int64_t count, Verdicts&& of_bits) {
  using V = Vector<Bits>;
  const int64_t stride = scan.values.layout.stride[0];
  // For data that is in the caches already, prefetching only costs.
  const bool is_beyond_cache = scan.count * sizeof(Bits) > (32 << 20);
  V rejected{};
  const auto verdicts = [&](const void* address) PG_LAMBDA { return V(of_bits(load<V>(address))); };

  // Strided and very short runs are gathered here, so that they too are tested as vectors.
  constexpr int kCapacity = 1024;
  Bits gathered[kCapacity + kLanes<Bits>];
  int64_t held = 0;
  const auto test_gathered = [&]() PG_LAMBDA {
    store(gathered + held, splat<V>(gathered[0]));
    for (int64_t i = 0; i < held; i += kLanes<Bits>) rejected |= verdicts(gathered + i);
    held = 0;
  };

  scan.values.layout.for_each_run(
      begin, count, [&](int64_t offset, int64_t, int64_t length) PG_LAMBDA {
        const char* run = scan.values.data + offset;
        if (stride == sizeof(Bits) && length >= kLanes<Bits>) {
          // The first and last vector overlap their neighbours, so that the rest can be aligned.
          const char* const last = run + length * sizeof(Bits) - kVectorBytes;
          rejected |= verdicts(run) | verdicts(last);
          run += -uintptr_t(run) % kVectorBytes / sizeof(Bits) * sizeof(Bits);
          for (; last - run >= 3 * kVectorBytes; run += 4 * kVectorBytes) {
            PG_UNROLL
            for (int line = 0; line < 4 * kVectorBytes; line += 64) {
              if (is_beyond_cache) prefetch(run, kAheadBytes + line);
            }
            rejected |= (verdicts(run) | verdicts(run + kVectorBytes)) |
                        (verdicts(run + 2 * kVectorBytes) | verdicts(run + 3 * kVectorBytes));
          }
          for (; run < last; run += kVectorBytes) rejected |= verdicts(run);
          return;
        }
        for (int64_t done = 0; done < length;) {
          const int64_t piece = lesser(length - done, kCapacity - held);
#pragma GCC unroll 4
          for (int64_t i = 0; i < piece; ++i)
            gathered[held + i] = load<Bits>(run + (done + i) * stride);
          done += piece;
          if ((held += piece) == kCapacity) test_gathered();
        }
      });
  if (held) test_gathered();
  return any_lane(rejected);
}

// A third of the exact test's work, for floats that are labels: no lane is set if all are whole, in
// the interval that starts at +0, or ignored.
template <class T, DType kDType>
bool has_unusual_floats(const Scan& scan, int64_t begin, int64_t count) {
  constexpr Format kFormat = format_of(kDType);
  using Bits = Unsigned<sizeof(T)>;
  using V = Vector<Bits>;
  const Interval valid = scan.predicate.valid[0];
  if (valid.first != 0 || valid.count == 0) return true;
  const V ignored = splat<V>(scan.predicate.ignore_mask ? scan.predicate.ignore_bits : 0);
  const V highest = splat<V>(truncated_magnitude(valid.count - 1, kFormat));
  return any_verdict<Bits>(scan, begin, count, [&](V bits) PG_LAMBDA {
    V nearest = bits;
    if constexpr (sizeof(T) == 2) {
      nearest = truncated_magnitude(nearest, kFormat);
    } else {
      const T rounder = uint64_t{1} << kFormat.mantissa;
      nearest = V((Vector<T>(nearest) + rounder) - rounder);
    }
    return bits != ignored ? lesser(nearest, highest) ^ bits : V{};
  });
}

template <class Element, bool kWholeFloats>
bool rejects_any_of(const Scan& scan, int64_t begin, int64_t count) {
  using Bits = Unsigned<sizeof(typename Element::Type)>;
  if constexpr (kWholeFloats) {
    if (!has_unusual_floats<typename Element::Type, Element::kDType>(scan, begin, count))
      return false;
  }
  const LaneTest<Vector<Bits>> test(scan.predicate);
  return any_verdict<Bits>(scan, begin, count, [&](Vector<Bits> bits) PG_LAMBDA {
    return test.template rejects<kWholeFloats>(bits, format_of(Element::kDType));
  });
}

}  // namespace

bool rejects_any(const Scan& scan, int64_t begin, int64_t count) {
  return visit_test(scan.values.dtype, scan.predicate.whole_floats, [&](auto element, auto whole) {
    return rejects_any_of<decltype(element), whole>(scan, begin, count);
  });
}

}  // namespace pg::cpu::PG_ISA
