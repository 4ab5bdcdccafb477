#include "cuda/slots.h"

#include <atomic>
#include <map>
#include <set>

namespace pg::cuda {
namespace {

struct Use {
  Ticket ticket = 0;  // 0 while the slot is free
  Stream stream;
  std::vector<Subject> subjects;
};

struct GraphUse : Use {
  std::atomic<bool> graph_is_gone{false};  // set by one of CUDA's threads
};

struct Pool {
  Slot* ring = nullptr;
  Use ring_uses[kRingSlots];
  Ticket next_ticket = 1;
  std::map<Ticket, Failure> evicted;  // failures whose slot was needed before they were taken

  Slot* graph_slots = nullptr;
  std::map<int, GraphUse> graph_uses;  // by slot
  Ticket next_graph_ticket = -1;
};

// Never freed: at exit kernels may still be writing, and the driver may already be gone.
Pool* pool = new Pool;

Slot* allocate_slots(int count) {
  const RelaxedCapture relaxed;
  void* memory;
  require_success(
      cudaHostAlloc(&memory, count * sizeof(Slot), cudaHostAllocPortable | cudaHostAllocMapped));
  return static_cast<Slot*>(memset(memory, 0, count * sizeof(Slot)));
}

int64_t sequence_of(const Slot& slot) { return __atomic_load_n(&slot.sequence, __ATOMIC_ACQUIRE); }

std::optional<Failure> read_failure(const Slot& slot, const Use& use) {
  if (slot.outcome.verdict == Verdict::kClean) return std::nullopt;
  return Failure{slot.outcome, use.subjects.at(slot.outcome.subject)};
}

// The slot's launch must have arrived.
std::optional<Failure> release_ring_slot(int index) {
  Use& use = pool->ring_uses[index];
  use.ticket = 0;
  return read_failure(pool->ring[index], use);
}

Receipt reserve_ring_slot() {
  if (!pool->ring) pool->ring = allocate_slots(kRingSlots);
  if (ticket_in_the_way()) throw std::logic_error("the next report slot is still in use");
  const int index = pool->next_ticket % kRingSlots;
  if (const Ticket previous = pool->ring_uses[index].ticket) {
    if (auto failure = release_ring_slot(index))
      pool->evicted.emplace(previous, std::move(*failure));
  }
  return {pool->ring + index, nullptr, index, pool->next_ticket};
}

Receipt reserve_graph_slot(Stream stream, cudaGraph_t graph) {
  if (!pool->graph_slots) pool->graph_slots = allocate_slots(kGraphSlots);
  int index = 0;
  while (pool->graph_uses.count(index)) ++index;
  if (index == kGraphSlots) {
    throw std::runtime_error(
        "more than 8,192 checks are captured in CUDA graphs; flush() frees those of deleted "
        "graphs");
  }
  Slot& slot = pool->graph_slots[index];
  slot.sequence = slot.acknowledged = 0;

  // The graph and its executables hold this object, and CUDA destroys it after their last replay.
  GraphUse& use = pool->graph_uses[index];
  use.ticket = pool->next_graph_ticket--;
  use.stream = stream;
  cudaUserObject_t owner;
  const auto on_destroy = [](void* flag) { static_cast<std::atomic<bool>*>(flag)->store(true); };
  const cudaError_t created = cudaUserObjectCreate(&owner, &use.graph_is_gone, on_destroy, 1,
                                                   cudaUserObjectNoDestructorSync);
  if (created != cudaSuccess) pool->graph_uses.erase(index);
  require_success(created);
  require_success(cudaGraphRetainUserObject(graph, owner, 1, cudaGraphUserObjectMove));
  return {&slot, nullptr, kRingSlots + index, use.ticket};
}

}  // namespace

Receipt reserve_slot(Stream stream) {
  cudaStreamCaptureStatus status;
  cudaGraph_t graph;
  require_success(cudaStreamGetCaptureInfo(handle_of(stream), &status, nullptr, &graph));
  if (status == cudaStreamCaptureStatusInvalidated)
    require_success(cudaErrorStreamCaptureInvalidated);
  return status == cudaStreamCaptureStatusActive ? reserve_graph_slot(stream, graph)
                                                 : reserve_ring_slot();
}

void commit_slot(const Receipt& receipt, Stream stream, std::vector<Subject> subjects) {
  if (receipt.is_captured()) {
    pool->graph_uses[receipt.index - kRingSlots].subjects = std::move(subjects);
  } else {
    pool->ring_uses[receipt.index] = {pool->next_ticket++, stream, std::move(subjects)};
  }
}

Ticket ticket_in_the_way() {
  const Ticket previous = pool->ring_uses[pool->next_ticket % kRingSlots].ticket;
  return previous && !has_arrived(previous) ? previous : 0;
}

bool has_arrived(Ticket ticket) {
  if (ticket <= 0 || !pool->ring)
    throw std::invalid_argument("a check that is captured in a CUDA graph cannot be waited for");
  // A later number means that the slot has been read and used again.
  return sequence_of(pool->ring[ticket % kRingSlots]) >= ticket;
}

void require_progress(Ticket ticket) {
  const Use& use = pool->ring_uses[ticket % kRingSlots];
  // Asking a stream that has since begun a capture would ruin the capture.
  if (use.ticket != ticket || is_capturing(use.stream)) return;
  const OnDevice on(use.stream.device);
  const RelaxedCapture relaxed;
  const cudaError_t status = cudaStreamQuery(handle_of(use.stream));
  if (status == cudaErrorNotReady || has_arrived(ticket)) return;
  require_success(status);
  throw std::runtime_error("a CUDA check ended without publishing its report");
}

std::optional<Failure> take(Ticket ticket) {
  if (pool->ring_uses[ticket % kRingSlots].ticket == ticket)
    return release_ring_slot(ticket % kRingSlots);
  auto evicted = pool->evicted.extract(ticket);
  return evicted ? std::optional(std::move(evicted.mapped())) : std::nullopt;
}

std::vector<int> devices_with_graphs() {
  std::set<int> devices;
  for (const auto& [index, use] : pool->graph_uses) devices.insert(use.stream.device);
  return {devices.begin(), devices.end()};
}

std::vector<Replayed> take_replayed() {
  std::vector<Replayed> result;
  for (auto entry = pool->graph_uses.begin(); entry != pool->graph_uses.end();) {
    Slot& slot = pool->graph_slots[entry->first];
    const GraphUse& use = entry->second;
    const bool is_gone = use.graph_is_gone;  // before the sequence, which is then final
    const int64_t sequence = sequence_of(slot), unread = sequence - slot.acknowledged;
    if (unread || is_gone)
      result.push_back(
          {use.ticket, unread, unread ? read_failure(slot, use) : std::nullopt, is_gone});
    __atomic_store_n(&slot.acknowledged, sequence, __ATOMIC_RELEASE);
    entry = is_gone ? pool->graph_uses.erase(entry) : std::next(entry);
  }
  return result;
}

void forget_after_fork() {
  forbid_devices();
  pool = new Pool;
}

}  // namespace pg::cuda
