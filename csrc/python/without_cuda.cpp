// A build without the CUDA kernels has the same interface. It issues no ticket, so nothing is ever
// waiting.
#ifndef PG_CUDA_VERSION

#include "cuda/api.h"

namespace pg::cuda {
namespace {

[[noreturn]] void refuse_ticket() {
  throw std::invalid_argument("no such ticket: this build has no CUDA kernels");
}

}  // namespace

bool has_arrived(Ticket) { refuse_ticket(); }
void require_progress(Ticket) { refuse_ticket(); }
std::optional<Failure> take(Ticket) { refuse_ticket(); }
std::vector<int> devices_in_use() { return {}; }
std::vector<int> devices_with_graphs() { return {}; }
bool is_capturing(Stream) { return false; }
void synchronize(int) {}
std::vector<Replayed> take_replayed() { return {}; }

}  // namespace pg::cuda

#endif
