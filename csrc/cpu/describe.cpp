// The second pass over a tensor that failed its scan.
#include "cpu/isa.h"
#include "cpu/parallel.h"
#include "cpu/scan.h"
#include "cpu/strided.h"

namespace pg::cpu {
namespace {

// Counts repeats of recent values, so that labels are tallied once each and not once a pixel.
template <DType kDType>
class Tallies {
 public:
  Tallies(const Predicate& predicate, Findings& findings)
      : predicate_(predicate), findings_(findings) {
    for (Entry& entry : entries_) entry = {0, 0, predicate.rejects(uint64_t{0}, format_of(kDType))};
  }

  ~Tallies() {
    for (const Entry& entry : entries_) flush(entry);
  }

  PG_INLINE bool is_bad(uint64_t bits) {
    constexpr Format kFormat = format_of(kDType);
    Entry& entry =
        entries_[(kFormat.is_float() ? bits * 0x9e3779b97f4a7c15 >> 53 : bits) % kEntries];
    if (entry.bits != bits) {
      flush(entry);
      entry = {bits, 0, predicate_.rejects(bits, kFormat)};
    }
    ++entry.times;
    return entry.is_bad;
  }

 private:
  static constexpr int kEntries = format_of(kDType).is_float() ? 2048 : 256;
  struct Entry {
    uint64_t bits;
    int64_t times;
    bool is_bad;
  };

  PG_INLINE void flush(const Entry& entry) {
    if (entry.times)
      findings_.tally.add(entry.bits, format_of(kDType), predicate_, findings_, entry.times);
  }

  const Predicate predicate_;
  Findings& findings_;
  Entry entries_[kEntries];
};

// Tallies the plain floats at the start of a run in bulk, and calls visit(i) for the others. It
// stops where those are the majority, and returns how far it got.
template <class Visitor>
int64_t sift_run(const Scan& scan, const char* run, int64_t length, Tally<int64_t>& tally,
                 Visitor&& visit) {
  constexpr int kPiece = 1024;
  const int bytes = format_of(scan.values.dtype).bytes;
  if (scan.predicate.whole_floats || !has_long_runs(scan.values, bytes)) return 0;
  int rest[kPiece];
  for (int64_t done = 0; done < length;) {
    const int count = lesser<int64_t>(length - done, kPiece);
    const auto [keys, rest_count] = kernels().sift(scan, run + done * bytes, count, rest);
    if (rest_count < count) {
      tally.fractional += count - rest_count;
      tally.values.include(keys);
      tally.valid_values.include(keys);
    }
    for (int i = 0; i < rest_count; ++i) visit(done + rest[i]);
    done += count;
    if (2 * rest_count > count) return done;
  }
  return length;
}

Findings describe_part(const Scan& scan, int64_t begin, int64_t count) {
  Findings findings;
  findings.clear();
  visit_dtype(scan.values.dtype, [&](auto element) {
    constexpr DType kDType = decltype(element)::kDType;
    Tallies<kDType> tallies(scan.predicate, findings);
    const int64_t stride = scan.values.layout.stride[0];
    // When the walk is in row-major order, only its first and last offenders need a position.
    const bool in_order = scan.positions.is_flat(1);
    int64_t last = -1;
    scan.values.layout.for_each_run(
        begin, count, [&](int64_t offset, int64_t done, int64_t length) {
          const auto bits_at = [&](int64_t i) PG_LAMBDA {
            return load_value_bits(scan.values.data + offset + i * stride, kDType);
          };
          const auto tally_and_locate = [&](int64_t i) {
            if (tallies.is_bad(bits_at(i)))
              findings.locate({scan.position(begin + done + i), bits_at(i)});
          };
          int64_t i = 0, last_in_run = -1;
          if constexpr (format_of(kDType).is_float())
            i = sift_run(scan, scan.values.data + offset, length, findings.tally, tally_and_locate);
          for (; i < length && !(in_order && findings.offender_count == kMaxOffenders); ++i)
            tally_and_locate(i);
          for (; i < length; ++i) last_in_run = tallies.is_bad(bits_at(i)) ? i : last_in_run;
          if (last_in_run >= 0) last = scan.position(begin + done + last_in_run);
        });
    findings.last_position = greater(findings.last_position, last);
  });
  return findings;
}

}  // namespace

Findings describe(const Scan& scan, int threads) {
  return describe_in_parts(scan.count, threads, [&](int64_t begin, int64_t count) {
    return describe_part(scan, begin, count);
  });
}

}  // namespace pg::cpu
