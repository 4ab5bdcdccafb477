// Tests elements a vector at a time, folding the results so that the loop has no branch.
#include "cpu/simd/kernels.h"
#include "cpu/simd/vector.h"
#include "cpu/strided.h"

namespace pg::cpu::PG_ISA {
namespace {

constexpr int kAheadBytes = 4096;    // the hardware's own prefetching stops at each page's end
constexpr int kLongestPeriod = 256;  // bytes

// A layout as rows that lie so close together that reading the gaps too is quickest.
struct CloseRows {
  int64_t width, step;  // of a row
  Layout starts;

  // False if the layout is not of that kind.
  PG_INLINE bool find(const Layout& layout, int64_t bytes) {
    const int inner = layout.ndim > 1 && layout.size[0] < 32;
    width = inner ? layout.size[0] : 1;
    step = layout.stride[0];
    const int64_t period = layout.stride[inner];
    if (layout.size[inner] < 64 || (step | period) % bytes || period <= (width - 1) * step ||
        period > lesser<int64_t>(width * kVectorBytes, kLongestPeriod))
      return false;
    starts.ndim = layout.ndim - inner;
    memcpy(starts.size, layout.size + inner, starts.ndim * sizeof(int64_t));
    memcpy(starts.stride, layout.stride + inner, starts.ndim * sizeof(int64_t));
    return true;
  }
};

// Folds mark(bits) over the elements, by OR or by taking the highest. Some are visited twice, and
// some neighbours of the range as well.
template <class Bits, bool kHighest, class Mark>
class Marks {
  using V = Vector<Bits>;

 public:
  PG_INLINE Marks(const Scan& scan, Mark mark) : scan_(scan), mark_(mark) {}

  PG_INLINE Bits of_range(int64_t begin, int64_t count) const {
    const Operand& values = scan_.values;
    V marks{};
    if (has_long_runs(values, sizeof(Bits))) {
      values.layout.for_each_run(begin, count, [&](int64_t offset, int64_t, int64_t length) {
        marks = fold(marks, of_run(values.data + offset, length));
      });
    } else if (CloseRows rows; rows.find(values.layout, sizeof(Bits))) {
      marks = of_rows(rows, begin / rows.width, ceil_div(begin + count, rows.width));
    } else {
      constexpr int kPiece = 1024;
      alignas(64) char piece[kPiece * sizeof(Bits)];
      for (int64_t done = 0; done < count; done += kPiece) {
        const int64_t length = lesser<int64_t>(count - done, kPiece);
        gather(values, begin + done, length, piece);
        marks = fold(marks, of_run(piece, length));
      }
    }
    return reduce_lanes<Bits>(marks, [](auto a, auto b) PG_LAMBDA { return fold(a, b); });
  }

 private:
  template <class T>
  static PG_INLINE T fold(T a, T b) {
    if constexpr (kHighest && sizeof(Bits) == 8) {  // AVX2 has no 64-bit max
      using Halves = Vector<uint32_t, sizeof(T) / 4>;
      return bit_cast<T>(greater(bit_cast<Halves>(a), bit_cast<Halves>(b)));
    } else {
      return kHighest ? greater(a, b) : T(a | b);
    }
  }

  PG_INLINE V at(const char* address) const { return V(mark_(load<V>(address))); }

  PG_INLINE V of_few(const char* run, int count) const {
    const V marks = V(mark_(load_lanes(reinterpret_cast<const Bits*>(run), count)));
    return lane_numbers<Bits>() < Bits(count) ? marks : V{};
  }

  PG_NO_INLINE V of_run(const char* run, int64_t length) const {
    if (length < kLanes<Bits>) return of_few(run, length);
    // For data that is in the caches already, prefetching only costs.
    const bool is_beyond_cache = scan_.count * sizeof(Bits) > (32 << 20);
    // The first and last vector overlap their neighbours, so that the rest can be aligned.
    const char* const last = run + length * sizeof(Bits) - kVectorBytes;
    V marks = fold(at(run), at(last));
    run += -uintptr_t(run) % kVectorBytes / sizeof(Bits) * sizeof(Bits);
    for (; last - run >= 3 * kVectorBytes; run += 4 * kVectorBytes) {
      PG_UNROLL
      for (int line = 0; line < 4 * kVectorBytes; line += 64) {
        if (is_beyond_cache) prefetch(run, kAheadBytes + line);
      }
      marks = fold(marks, fold(fold(at(run), at(run + kVectorBytes)),
                               fold(at(run + 2 * kVectorBytes), at(run + 3 * kVectorBytes))));
    }
    for (; run < last; run += kVectorBytes) marks = fold(marks, at(run));
    return marks;
  }

  PG_NO_INLINE V of_rows(const CloseRows& rows, int64_t first, int64_t end) const {
    const int period = rows.starts.stride[0], advance = kVectorBytes % period;
    // Set at the elements and clear in the gaps.
    char pattern[kLongestPeriod + kVectorBytes] = {};
    for (int x = 0; x < rows.width; ++x) store(pattern + x * rows.step, Bits(~Bits{}));
    for (int i = period; i < period + kVectorBytes; ++i) pattern[i] = pattern[i - period];
    V marks{};
    rows.starts.for_each_run(first, end - first, [&](int64_t offset, int64_t, int64_t length) {
      const char* run = scan_.values.data + offset;
      int64_t left = (length - 1) * period + (rows.width - 1) * rows.step + sizeof(Bits);
      int phase = 0;
      for (; left >= kVectorBytes; left -= kVectorBytes, run += kVectorBytes) {
        marks = fold(marks, at(run) & load<V>(pattern + phase));
        phase += phase < period - advance ? advance : advance - period;
      }
      marks = fold(marks, of_few(run, left / sizeof(Bits)) & load<V>(pattern + phase));
    });
    return marks;
  }

  const Scan& scan_;
  const Mark mark_;
};

template <class Bits, class Verdicts>
PG_INLINE bool any_verdict(const Scan& scan, int64_t begin, int64_t count, Verdicts verdicts) {
  return Marks<Bits, false, Verdicts>(scan, verdicts).of_range(begin, count);
}

// Of 64-bit marks it takes the highest of each half.
template <class Bits, class Mark>
PG_INLINE Bits highest_mark(const Scan& scan, int64_t begin, int64_t count, Mark mark) {
  return Marks<Bits, true, Mark>(scan, mark).of_range(begin, count);
}

// The bits of a whole number near each of these floats, which is the float itself if that is whole.
template <class T, DType kDType, class V>
PG_INLINE V made_whole(V bits) {
  constexpr Format kFormat = format_of(kDType);
  if constexpr (sizeof(T) > 2) {
    const T rounder = uint64_t{1} << kFormat.mantissa;
    return V((Vector<T>(bits) + rounder) - rounder);
  } else if constexpr (kShiftsEach16BitLane) {
    return truncated_magnitude(bits, kFormat);
  } else {
    // Moved to a float32's place, the bits are the value times a power of two.
    constexpr int kDown = kFormat.mantissa - 7;
    const float rounder = bit_cast<float>(uint32_t(kFormat.bias() + 23) << 23);
    const auto of_upper = [&](Vector<uint32_t> words) PG_LAMBDA {
      return Vector<uint32_t>((Vector<float>(words >> kDown) + rounder) - rounder) << kDown;
    };
    const auto words = Vector<uint32_t>(bits);
    return V((of_upper(words & 0xffff0000) & 0xffff0000) | of_upper(words << 16) >> 16);
  }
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
  return any_verdict<Bits>(scan, begin, count, [=](V bits) PG_LAMBDA {
    return bits != ignored ? lesser(made_whole<T, kDType>(bits), highest) ^ bits : V{};
  });
}

template <class Element, bool kWholeFloats>
bool rejects_any_of(const Scan& scan, int64_t begin, int64_t count) {
  using Bits = Unsigned<sizeof(typename Element::Type)>;
  using V = Vector<Bits>;
  const auto [low, high] = scan.predicate.valid;
  if constexpr (kWholeFloats) {
    if (!has_unusual_floats<typename Element::Type, Element::kDType>(scan, begin, count))
      return false;
  } else if (low.count >> 32 == 0 || uint32_t(low.count) == 0) {  // so that one half decides
    // The two commonest tests come down to a maximum, at half the work.
    constexpr Bits kSign = format_of(Element::kDType).sign_bit();
    const bool starts_at_zero = low.first == 0 && low.count > 0;
    if (starts_at_zero && high.count <= 1) {  // labels and probabilities
      const V exception = splat<V>(high.count ? high.first : 0);
      const auto mark = [=](V bits) PG_LAMBDA { return bits == exception ? V{} : bits; };
      return highest_mark<Bits>(scan, begin, count, mark) >= low.count;
    }
    if (starts_at_zero && high.first == kSign && high.count == low.count) {  // finite floats
      const auto mark = [](V bits) PG_LAMBDA { return bits & Bits(kSign - 1); };
      return highest_mark<Bits>(scan, begin, count, mark) >= low.count;
    }
  }
  const LaneTest<V> test(scan.predicate);
  return any_verdict<Bits>(scan, begin, count, [=](V bits) PG_LAMBDA {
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
