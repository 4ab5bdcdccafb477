// Takes the bulk of a float tensor off the hands of cpu/describe.cpp, a vector at a time.
#include "cpu/simd/convert.h"
#include "cpu/simd/kernels.h"

namespace pg::cpu::PG_ISA {
namespace {

template <class T, DType kDType>
Sifted sift_as(const Predicate& predicate, const char* elements, int count, int* rest) {
  constexpr Format kFormat = format_of(kDType);
  using Key = IndexOf<RealOf<T>>;
  using Keys = Vector<Key>;
  using V = Vector<std::make_unsigned_t<Key>>;
  const LaneTest<V> test(predicate);
  const Extent<Key> empty = Extent<Key>::empty();
  Keys lowest = splat<Keys>(empty.lowest), highest = splat<Keys>(empty.highest);
  int i = 0, rest_count = 0;
  for (; count - i >= kLanes<Key>; i += kLanes<Key>) {
    V bits;
    if constexpr (sizeof(T) == 2) {
      bits = widen(load<HalfWords>(elements + i * sizeof(T)));
    } else {
      bits = load<V>(elements + i * sizeof(T));
    }
    const Keys is_plain = is_fractional(bits, kFormat) &
                          ~test.template rejects<false>(bits, kFormat) &
                          ((bits & test.ignore_mask) != test.ignore_bits);
    const Keys size = Keys(bits & splat<V>(kFormat.magnitude_bits()));
    const Keys key = Keys(bits) == size ? size : -size;
    lowest = is_plain ? lesser(key, lowest) : lowest;
    highest = is_plain ? greater(key, highest) : highest;
    if (!any_lane(~is_plain)) continue;
    for (int lane = 0; lane < kLanes<Key>; ++lane) {
      rest[rest_count] = i + lane;
      rest_count += !is_plain[lane];
    }
  }
  for (; i < count; ++i) rest[rest_count++] = i;
  return {{~max_lane<Key>(~lowest), max_lane<Key>(highest)}, rest_count};
}

}  // namespace

Sifted sift(const Scan& scan, const char* elements, int count, int* rest) {
  return visit_float(scan.values.dtype, [&](auto element) PG_LAMBDA {
    using Element = decltype(element);
    return sift_as<typename Element::Type, Element::kDType>(scan.predicate, elements, count, rest);
  });
}

}  // namespace pg::cpu::PG_ISA
