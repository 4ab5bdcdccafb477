// Describing a failure with many blocks. It happens on the device, in stream order, because the
// tensor may be overwritten or freed before the host looks.
//
// A thread counts in registers and keeps its lists in the block's dossier. Each block adds that to
// the slot's, and the last one to do so turns the sum into Findings.
#pragma once

#include "cuda/collectives.cuh"
#include "cuda/report.cuh"

namespace pg::cuda {

// The blocks that share the work.
struct Crew {
  int member, size;
};

struct BlockDossier {
  Dossier dossier;
  uint8_t seen[256];  // a store is cheaper than an atomic
  bool is_last;
  Findings findings;
};

// Keys as Words of which the greatest is the highest key, or the lowest.
__device__ __forceinline__ Word rising(int64_t key) {
  return Word(key) ^ Word { 1 } << 63;
}
__device__ __forceinline__ Word falling(int64_t key) { return ~rising(key); }
__device__ __forceinline__ int64_t key_of_rising(Word word) { return word ^ Word{1} << 63; }
__device__ __forceinline__ int64_t key_of_falling(Word word) { return key_of_rising(~word); }

// Keeps the `size` greatest distinct values, greatest first, without a lock: each place keeps the
// greater of two and passes the other on. Places only grow, so a stale read can do no harm.
__device__ __noinline__ inline void insert(Word* list, int size, Word value) {
  PG_NO_UNROLL
  for (int place = 0; place < size && value; ++place) {
    Word held = load_relaxed(list + place);
    if (held < value) held = atomicMax(list + place, value);
    value = held == value ? 0 : lesser(held, value);
  }
}

__device__ __forceinline__ void add_to(Dossier& dossier, int place, Word value) {
  Word* const word = dossier.at + place;
  if (place >= Dossier::kOffenders) {
    const bool is_offender = place < Dossier::kDistinct;
    const int first = is_offender ? Dossier::kOffenders : Dossier::kDistinct;
    const int end = is_offender ? Dossier::kDistinct : Dossier::kSize;
    if (value > load_relaxed(dossier.at + end - 1)) insert(dossier.at + first, end - first, value);
  } else if (value == 0) {
    return;
  } else if (place >= Dossier::kSeen) {
    atomicOr(word, value);
  } else if (place >= Dossier::kEnds) {
    atomicMax(word, value);
  } else {
    atomicAdd(word, value);
  }
}

// The offenders' bits are left for the caller to read.
__device__ __forceinline__ void decode(const Dossier& dossier, Findings& findings) {
  const Word *const counts = dossier.at + Dossier::kCounts, *const ends =
                                                                dossier.at + Dossier::kEnds;
  findings.clear();
  Tally<int64_t>& tally = findings.tally;
  tally = {int64_t(counts[0]),
           int64_t(counts[1]),
           int64_t(counts[2]),
           int64_t(counts[3]),
           int64_t(counts[4]),
           int64_t(counts[5]),
           {key_of_falling(ends[0]), key_of_rising(ends[1])},
           {key_of_falling(ends[2]), key_of_rising(ends[3])}};
  findings.last_position = int64_t(ends[4]) - 1;
  PG_NO_UNROLL
  for (int place = Dossier::kSeen; place < Dossier::kSize; ++place) {
    const Word word = dossier.at[place];
    if (place < Dossier::kOffenders) {
      findings.seen[place - Dossier::kSeen] = word;
    } else if (word && place < Dossier::kDistinct) {
      findings.offenders[findings.offender_count++].position = key_of_falling(word);
    } else if (word) {
      findings.distinct[findings.distinct_count++] = key_of_falling(word);
    }
  }
  // The highest key of all falls to 0, which a list takes for an empty place.
  const bool is_bad = tally.values.highest == INT64_MAX && tally.valid_values.highest != INT64_MAX;
  if (is_bad && findings.distinct_count <= kMaxDistinct)
    findings.distinct[findings.distinct_count++] = INT64_MAX;
}

// Every thread of every block of the crew calls it. True in the one block that then has the
// findings of all.
__device__ __noinline__ inline bool hand_in(Tally<int64_t> tally, int64_t last_position, Crew crew,
                                            Scratch& scratch) {
  BlockDossier& block = block_shared<BlockDossier>();
  Dossier& dossier = block.dossier;
  tally = reduce_team(tally, kWarp, [](Tally<int64_t> sum, const Tally<int64_t>& other) {
    sum.include(other);
    return sum;
  });
  last_position = reduce_team(last_position, kWarp, [](auto a, auto b) { return greater(a, b); });
  if (threadIdx.x % kWarp == 0) {
    const Word words[Dossier::kSeen] = {Word(tally.bad),
                                        Word(tally.ignored),
                                        Word(tally.nan),
                                        Word(tally.positive_inf),
                                        Word(tally.negative_inf),
                                        Word(tally.fractional),
                                        falling(tally.values.lowest),
                                        rising(tally.values.highest),
                                        falling(tally.valid_values.lowest),
                                        rising(tally.valid_values.highest),
                                        Word(last_position + 1)};
    PG_UNROLL
    for (int place = 0; place < Dossier::kSeen; ++place) add_to(dossier, place, words[place]);
  }
  __syncthreads();  // every thread has had its say
  const int place = threadIdx.x;
  if (const int word = place - Dossier::kSeen; word >= 0 && place < Dossier::kOffenders) {
    PG_NO_UNROLL
    for (int bit = 0; bit < 64; ++bit)
      dossier.at[place] |= Word{block.seen[64 * word + bit]} << bit;
  }
  if (crew.size > 1) {
    if (place < Dossier::kSize) add_to(scratch.dossier, place, dossier.at[place]);
    __syncthreads();  // the block's part has been sent
    if (threadIdx.x == 0) {
      __threadfence();  // the part is in place before it counts as handed in
      block.is_last = atomicAdd(&scratch.handed_in, Word{1}) == Word(crew.size - 1);
      __threadfence();  // the parts are read only after the last one
    }
    __syncthreads();  // thread 0 has said whether this block is the last
    if (!block.is_last) return false;
    if (place < Dossier::kSize) {
      dossier.at[place] = load_relaxed(scratch.dossier.at + place);
      store_relaxed(scratch.dossier.at + place, 0);
    }
    if (threadIdx.x == 0) store_relaxed(&scratch.handed_in, 0);
  }
  __syncthreads();  // the dossier is whole
  if (threadIdx.x == 0) decode(dossier, block.findings);
  __syncthreads();  // and has been decoded
  return true;
}

// One thread's part. Every thread of the block constructs one, and ends with hand_in().
template <class Key>
class Surveyor {
 public:
  __device__ __forceinline__ Surveyor(Format format, const Predicate& predicate)
      : format_(format), predicate_(predicate), block_(block_shared<BlockDossier>()) {
    for (unsigned i = threadIdx.x; i < sizeof(block_.seen); i += blockDim.x) block_.seen[i] = 0;
    if (threadIdx.x < Dossier::kSize) block_.dossier.at[threadIdx.x] = 0;
    __syncthreads();  // the dossier is empty before anyone adds to it
  }

  // position() is called only for a bad element.
  template <class Position>
  __device__ __forceinline__ void examine(typename Tally<Key>::Bits bits, Position&& position) {
    if (!tally_.add(bits, format_, predicate_, *this)) return;
    const int64_t where = position();
    last_position_ = greater(last_position_, where);
    add_to(block_.dossier, Dossier::kOffenders, falling(where));
  }

  __device__ __forceinline__ void see(unsigned value) { block_.seen[value] = 1; }

  __device__ __forceinline__ void add_distinct(Key key) {
    const Word word = falling(widened_key(key, format_));
    if (word != latest_) add_to(block_.dossier, Dossier::kDistinct, word);
    latest_ = word;
  }

  __device__ __forceinline__ bool hand_in(Crew crew, const Receipt& receipt) const {
    return cuda::hand_in(tally_.widened(format_), last_position_, crew, *receipt.scratch);
  }

 private:
  const Format format_;
  const Predicate predicate_;
  BlockDossier& block_;
  Tally<Key> tally_ = Tally<Key>::empty();
  int64_t last_position_ = -1;
  Word latest_ = 0;  // bad values come in runs
};

// Every thread of the block for which hand_in() was true calls it.
template <class AddressOf>
__device__ __forceinline__ void publish_findings(const Receipt& receipt, OutcomeHeader header,
                                                 DType dtype, AddressOf&& address_of) {
  Findings& findings = block_shared<BlockDossier>().findings;
  if (int(threadIdx.x) < findings.offender_count) {
    Offender& offender = findings.offenders[threadIdx.x];
    offender.bits = load_value_bits(address_of(offender.position), dtype);
  }
  __syncthreads();  // the offenders have been read
  if (threadIdx.x == 0) publish(receipt, header, &findings);
}

}  // namespace pg::cuda
