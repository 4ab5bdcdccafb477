// The one parallel loop. It runs on the OpenMP pool that torch already loaded.
#pragma once

#include <vector>

#include "core/findings.h"

// libgomp is called by hand: clang turns a pragma into calls of another runtime, with its own pool.
#ifndef __APPLE__
extern "C" {
void GOMP_parallel(void (*body)(void*), void* argument, unsigned threads, unsigned flags) noexcept;
int omp_get_num_threads() noexcept;
int omp_get_thread_num() noexcept;
}
#endif

namespace pg::cpu {

// Each thread takes one block of consecutive tasks, so that threads rarely fault the same page.
template <class Task>
void parallel_for(int64_t tasks, int threads, Task&& task) {
  auto take_block = [&](int64_t thread, int64_t team) {
    const int64_t size = tasks / team, spare = tasks % team;
    const int64_t begin = thread * size + lesser(thread, spare);
    const int64_t end = begin + size + (thread < spare);
    for (int64_t index = begin; index < end; ++index) task(index);
  };
#ifndef __APPLE__
  if (threads > 1 && tasks > 1) {
    const auto body = [](void* take) noexcept {
      (*static_cast<decltype(take_block)*>(take))(omp_get_thread_num(), omp_get_num_threads());
    };
    return GOMP_parallel(body, &take_block, threads, 0);
  }
#endif
  take_block(0, 1);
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
