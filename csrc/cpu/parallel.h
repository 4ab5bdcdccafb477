// The one parallel loop. It runs on the OpenMP pool that torch already loaded.
#pragma once

#include <vector>

#include "core/findings.h"

namespace pg::cpu {

// Each thread takes one block of consecutive tasks, so that threads rarely fault the same page.
template <class Task>
void parallel_for(int64_t tasks, int threads, Task&& task) {
  if (threads > 1 && tasks > 1) {
#pragma omp parallel for schedule(static) num_threads(threads)
    for (int64_t index = 0; index < tasks; ++index) task(index);
  } else {
    for (int64_t index = 0; index < tasks; ++index) task(index);
  }
}

// Merges describe(begin, count) over one part of [0, extent) for each thread.
template <class Describe>
Findings describe_in_parts(int64_t extent, int threads, Describe&& describe) {
  std::vector<Findings> parts(threads);
  const int64_t size = ceil_div(extent, threads);
  parallel_for(threads, threads, [&](int64_t part) {
    const int64_t begin = lesser(part * size, extent);
    parts[part] = describe(begin, lesser(size, extent - begin));
  });
  for (int part = 1; part < threads; ++part) parts[0].merge(parts[part]);
  return parts[0];
}

}  // namespace pg::cpu
