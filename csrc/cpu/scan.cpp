// The CPU scan: a pass that yields one bit, and a second pass that describes a failure.
#include "cpu/scan.h"

#include <algorithm>
#include <atomic>
#include <vector>

#include "cpu/isa.h"
#include "cpu/parallel.h"

namespace pg::cpu {
namespace {

constexpr int64_t kTaskBytes = 128 << 10;

int64_t task_size(const Scan& scan) { return kTaskBytes / format_of(scan.values.dtype).bytes; }

}  // namespace

int64_t first_rejecting(const Scan* scans, int64_t count, int threads) {
  const auto rejects_any = kernels().rejects_any;
  if (threads == 1) {
    for (int64_t i = 0; i < count; ++i) {
      for (int64_t begin = 0, size = task_size(scans[i]); begin < scans[i].count; begin += size) {
        if (rejects_any(scans[i], begin, lesser(size, scans[i].count - begin))) return i;
      }
    }
    return -1;
  }
  std::vector<int64_t> first_task(count + 1);
  for (int64_t i = 0; i < count; ++i) {
    first_task[i + 1] = first_task[i] + ceil_div(scans[i].count, task_size(scans[i]));
  }
  std::atomic<int64_t> first{count};
  parallel_for(first_task[count], threads, [&](int64_t task) {
    const int64_t i =
        std::upper_bound(first_task.begin(), first_task.end(), task) - first_task.begin() - 1;
    int64_t known = first.load(std::memory_order_relaxed);
    const int64_t size = task_size(scans[i]), begin = (task - first_task[i]) * size;
    if (i >= known || !rejects_any(scans[i], begin, lesser(size, scans[i].count - begin))) return;
    while (i < known && !first.compare_exchange_weak(known, i)) {
    }
  });
  return first < count ? first.load() : -1;
}

}  // namespace pg::cpu
