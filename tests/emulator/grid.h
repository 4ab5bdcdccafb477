// Runs one kernel launch on the CPU.
#pragma once

#include <cuda_runtime.h>

#include <deque>
#include <functional>
#include <string>

namespace emulator {

struct HostStore {
  int64_t* address;
  int64_t value;
  bool pause;  // the host gets a look before the next store lands
};

void seed(uint64_t value);
// The fence at "file:line" orders nothing from now on.
void delete_fence(const std::string& place);

// Returns what went wrong, or "". Stores to host memory join `in_flight`, in an order that the
// hardware could choose.
std::string run_grid(const std::function<void()>& thread_body, dim3 grid, unsigned threads,
                     std::deque<HostStore>& in_flight);

}  // namespace emulator
