// The CUDA back end as the binding sees it, free of CUDA's headers.
//
// Callers serialise every call (the binding holds the GIL), except those marked thread-safe.
#pragma once

#include <optional>
#include <stdexcept>
#include <vector>

#include "core/pointwise.h"
#include "core/segmentation.h"
#include "core/subject.h"

namespace pg::cuda {

#ifdef PG_CUDA_VERSION
inline constexpr bool kBuilt = true;
#else
inline constexpr bool kBuilt = false;
#endif

// The driver is too old, or the build has no code for this card.
struct Unserved : std::runtime_error {
  using std::runtime_error::runtime_error;
};

struct Stream {
  int device;
  void* handle;
};

// Names a launch's report. Positive tickets count up; a launch captured in a graph has a negative
// one.
using Ticket = int64_t;

// `subjects` describes the tensors that Outcome::subject may name.
Ticket scan(const Scan& scan, Stream stream, std::vector<Subject> subjects);

// What a scan of int64 labels can leave for torch's loss, which must run before the verdict.
struct StandIn {
  int64_t* labels;  // row-major, with the ignored value for each bad one
  float* poison;    // NaN if one was bad, else -0.0, which adds nothing to any loss
};
Ticket scan(const Scan& scan, StandIn stand_in, Stream stream, std::vector<Subject> subjects);

inline constexpr int kMaxListed = 96;  // what fits in 4 KB of kernel arguments
// Whether a finiteness scan can share a launch with others.
bool is_listable(const Scan& scan);
Ticket scan_finite_list(const std::vector<Scan>& scans, Stream stream,
                        std::vector<Subject> subjects);

// What the blocks of a forward pass leave, in device memory that the caller provides.
struct Partials {
  static constexpr int kMost = 4096;
  enum Sign : uint8_t { kHasSuspects = 1, kHasWeight = 2 };

  Totals totals[kMost];
  uint8_t signs[kMost];  // enough of the totals to foresee a failure, and quicker to read
};

Ticket forward(const CrossEntropy& problem, Partials* partials, Stream stream,
               std::vector<Subject> subjects);
Ticket forward(const Pointwise& problem, Partials* partials, Stream stream,
               std::vector<Subject> subjects);
Ticket backward(const CrossEntropy& problem, const ClassScores& gradient, Stream stream,
                std::vector<Subject> subjects);

// Its forward pass needs so many doubles after `partials`, and its backward pass so many as
// `spare`.
int64_t spare_doubles(const Segmentation& problem);
int64_t spare_doubles_of_backward(const Segmentation& problem);
Ticket forward(const Segmentation& problem, Partials* partials, Stream stream,
               std::vector<Subject> subjects);
// With a resize the gradient is contiguous Reals.
Ticket backward(const Segmentation& problem, const ClassScores& gradient, void* spare,
                Stream stream, std::vector<Subject> subjects);

void backward(const Pointwise& problem, const Operand& gradient, Stream stream);

// The ticket that must arrive before another launch finds a free slot, or 0.
Ticket ticket_in_the_way();
// Makes no CUDA call, so it also works after the context has died. Thread-safe.
bool has_arrived(Ticket ticket);
// Throws if the ticket can no longer arrive.
void require_progress(Ticket ticket);
// The failure of an arrived ticket, once.
std::optional<Failure> take(Ticket ticket);

struct Replayed {
  Ticket ticket;
  int64_t failed_replays;  // 0 with a graph that is gone and had nothing left to report
  std::optional<Failure> first;
  bool graph_is_gone;
};

std::vector<int> devices_in_use();
std::vector<int> devices_with_graphs();
bool is_capturing(Stream stream);
void synchronize(int device);  // thread-safe
// What captured checks have reported since the last call.
std::vector<Replayed> take_replayed();

// In a forked child: forget the parent's slots without touching them.
void forget_after_fork();

}  // namespace pg::cuda
