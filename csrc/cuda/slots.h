// Reports reach the host through slots in mapped pinned memory: no copy, allocation or memset a
// call.
#pragma once

#include "cuda/device.h"

namespace pg::cuda {

inline constexpr int kRingSlots = 1024;   // used in turn by ordinary launches
inline constexpr int kGraphSlots = 8192;  // each owned by one captured launch, for its graph's life

struct alignas(64) Slot {
  // Stored last. In the ring it is the launch's ticket; in a graph's slot, the number of failed
  // replays, because a replay's arguments are frozen and no host code runs for it.
  int64_t sequence;
  int64_t acknowledged;  // in a graph's slot: the sequence that the host last read
  Outcome outcome;
};

// What a kernel is told about its slot.
struct Receipt {
  Slot* slot;
  Scratch* scratch;
  int index;  // unique among all slots
  Ticket ticket;

  PG_INLINE bool is_captured() const { return ticket < 0; }
};

// Call both with the stream's device current, around the launch. A reservation that is never
// committed costs nothing.
Receipt reserve_slot(Stream stream);
void commit_slot(const Receipt& receipt, Stream stream, std::vector<Subject> subjects);

// Runs enqueue(device, receipt), which launches kernels that end by publishing to the receipt.
template <class Enqueue>
Ticket submit(Stream stream, std::vector<Subject> subjects, Enqueue&& enqueue) {
  const OnDevice device(stream.device);
  Scratch* const scratch = device.scratch();
  Receipt receipt = reserve_slot(stream);
  receipt.scratch = scratch + receipt.index;
  enqueue(device, receipt);
  commit_slot(receipt, stream, std::move(subjects));
  return receipt.ticket;
}

}  // namespace pg::cuda
