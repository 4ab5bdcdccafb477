// What a failed check learns about a tensor: a small fixed record, the same on every back end.
//
// Findings of parts merge into the findings of the whole, whatever the split and the order.
#pragma once

#include "core/tally.h"

namespace pg {

inline constexpr int kMaxOffenders = 8;
inline constexpr int kMaxDistinct = 16;

struct Offender {
  int64_t position;  // row-major
  uint64_t bits;
};

struct Findings {
  Tally<int64_t> tally;
  uint64_t seen[4];  // which of 0..255 occur, the ignored value aside
  int64_t last_position;
  int32_t offender_count, distinct_count;
  Offender offenders[kMaxOffenders];   // the first ones
  int64_t distinct[kMaxDistinct + 1];  // the lowest bad keys; one to spare shows that more exist

  PG_INLINE void clear() {
    *this = Findings{};
    tally = Tally<int64_t>::empty();
    last_position = -1;
  }

  PG_INLINE void locate(Offender offender) {
    last_position = greater(last_position, offender.position);
    int place = offender_count;
    if (place == kMaxOffenders && offender.position > offenders[--place].position) return;
    offender_count = place + 1;
    for (; place > 0 && offenders[place - 1].position > offender.position; --place) {
      offenders[place] = offenders[place - 1];
    }
    offenders[place] = offender;
  }

  PG_INLINE void merge(const Findings& other) {
    tally.include(other.tally);
    for (int word = 0; word < 4; ++word) seen[word] |= other.seen[word];
    last_position = greater(last_position, other.last_position);
    for (int i = 0; i < other.offender_count; ++i) locate(other.offenders[i]);
    for (int i = 0; i < other.distinct_count; ++i) add_distinct(other.distinct[i]);
  }

  PG_INLINE void see(unsigned value) { seen[value / 64] |= uint64_t{1} << value % 64; }

  PG_INLINE void add_distinct(int64_t key) {
    int place = distinct_count;
    while (place > 0 && distinct[place - 1] > key) --place;
    if (place > kMaxDistinct || (place > 0 && distinct[place - 1] == key)) return;
    distinct_count = lesser(distinct_count + 1, kMaxDistinct + 1);
    for (int i = distinct_count - 1; i > place; --i) distinct[i] = distinct[i - 1];
    distinct[place] = key;
  }
};

enum class Verdict : int32_t {
  kClean,
  kRejected,       // the findings say which elements
  kEmptyMean,      // a mean over nothing: a warning, with the findings of the labels
  kTotalOverflow,  // every term of a loss is finite, but their total is not
  kLogitsEdited,   // a backward pass read other logits than its forward pass had
};

// The answer to one launch or one CPU call.
struct Outcome {
  Verdict verdict;
  int32_t subject;  // which of the call's tensors the findings describe
  Findings findings;
};

}  // namespace pg
