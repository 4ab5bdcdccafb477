// The second pass over a tensor that failed its scan.
#include "cpu/parallel.h"
#include "cpu/scan.h"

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
          int64_t i = 0, last_in_run = -1;
          for (; i < length && !(in_order && findings.offender_count == kMaxOffenders); ++i) {
            if (tallies.is_bad(bits_at(i)))
              findings.locate({scan.position(begin + done + i), bits_at(i)});
          }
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
