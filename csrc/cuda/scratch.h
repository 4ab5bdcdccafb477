// The device memory through which the blocks of one launch talk. Each report slot has its own.
#pragma once

#include "core/findings.h"

namespace pg::cuda {

using Word = unsigned long long;  // CUDA's type for 64-bit atomics

// Findings in a form that atomics can merge, in any order. It is empty when all zeros.
struct Dossier {
  enum Place {
    kCounts = 0,             // added
    kEnds = kCounts + 6,     // the greatest is kept: of the two extents, then the last position
    kSeen = kEnds + 5,       // or-ed
    kOffenders = kSeen + 4,  // a list of the greatest
    kDistinct = kOffenders + kMaxOffenders,  // another
    kSize = kDistinct + kMaxDistinct + 1,
  };
  Word at[kSize];
};

// A launch finds it zeroed, the roll's round aside, and leaves it so before it publishes.
struct Scratch {
  Word roll;       // see roll_call.cuh
  Word suspicion;  // the greatest that a block has brought to the roll call
  Word handed_in;  // how many blocks have added to the dossier, or to a fingerprint
  Dossier dossier;
};

// The current device's, one for each slot.
Scratch* find_scratch();

}  // namespace pg::cuda
