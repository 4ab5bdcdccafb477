// The one parallel loop. It runs on the OpenMP pool that torch already loaded.
#pragma once

#include <cstdint>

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

}  // namespace pg::cpu
