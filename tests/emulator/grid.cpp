// A fiber for each thread. Blocks run one after another in a shuffled order, and within a block a
// random runnable thread goes as far as its next barrier, shuffle, fence or atomic.
#include "grid.h"

#include <ucontext.h>

#include <algorithm>
#include <cstring>
#include <memory>
#include <numeric>
#include <random>
#include <vector>

#include "cuda/platform.cuh"

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#include <sanitizer/common_interface_defs.h>
#endif

dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {
namespace {

constexpr size_t kStackBytes = 128 << 10;
constexpr size_t kMostSharedBytes = 48 << 10;
constexpr unsigned kWarp = 32, kMostThreads = 1024;

struct Fiber {
  void* context[5];
  const void* stack = nullptr;
  size_t stack_bytes = 0;
  std::vector<HostStore> unfenced;
};

struct Barrier {
  std::vector<unsigned> waiting;
  unsigned round = 0;
  unsigned values[2][kWarp];  // two rounds, since a fast thread may start the next one
};

Fiber scheduler, fibers[kMostThreads];
Barrier block_barrier, warp_barriers[kMostThreads / kWarp];
std::vector<unsigned> runnable;
unsigned finished;
uint64_t block_number = 0;
size_t shared_bytes;
const std::function<void()>* body;
std::deque<HostStore>* host_stores;
std::string fault;
std::minstd_rand shuffler;

void before_switch([[maybe_unused]] const Fiber& to) {
#ifdef __SANITIZE_ADDRESS__
  __sanitizer_start_switch_fiber(nullptr, to.stack, to.stack_bytes);
#endif
}

void after_switch([[maybe_unused]] bool from_scheduler) {
#ifdef __SANITIZE_ADDRESS__
  __sanitizer_finish_switch_fiber(nullptr, from_scheduler ? &scheduler.stack : nullptr,
                                  from_scheduler ? &scheduler.stack_bytes : nullptr);
#endif
}

// swapcontext makes a system call each time, so it only starts a fiber; these builtins do the rest.
__attribute__((noipa, no_sanitize_address)) void jump(Fiber& to) {
  __builtin_longjmp(to.context, 1);
}

__attribute__((noipa, no_sanitize_address)) void switch_to(Fiber& to, Fiber& from) {
  if (!__builtin_setjmp(from.context)) {
    before_switch(to);
    jump(to);
  }
  after_switch(&from != &scheduler);
}

void suspend() { switch_to(scheduler, fibers[threadIdx.x]); }

void give_way() {
  runnable.push_back(threadIdx.x);
  suspend();
}

void fiber_main() {
  after_switch(true);
  for (;;) {
    suspend();
    (*body)();
    ++finished;
  }
}

__attribute__((noipa, no_sanitize_address)) void start_fiber(unsigned thread) {
  static std::unique_ptr<char[]> stacks[kMostThreads];
  if (!stacks[thread]) stacks[thread].reset(new char[kStackBytes]);
#ifdef __SANITIZE_ADDRESS__
  __asan_unpoison_memory_region(stacks[thread].get(), kStackBytes);
#endif
  static ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp = stacks[thread].get();
  context.uc_stack.ss_size = kStackBytes;
  makecontext(&context, fiber_main, 0);
  fibers[thread].stack = stacks[thread].get();
  fibers[thread].stack_bytes = kStackBytes;
  threadIdx = {thread, 0, 0};
  if (!__builtin_setjmp(scheduler.context)) {
    before_switch(fibers[thread]);
    setcontext(&context);
  }
  after_switch(false);
}

// Ends the launch: this thread is never resumed.
void fail(const char* message) {
  fault = message;
  suspend();
}

void arrive(Barrier& barrier, unsigned members) {
  barrier.waiting.push_back(threadIdx.x);
  if (barrier.waiting.size() == members) {
    runnable.insert(runnable.end(), barrier.waiting.begin(), barrier.waiting.end());
    barrier.waiting.clear();
    ++barrier.round;
  }
  suspend();
}

void run_block() {
  ++block_number;
  shared_bytes = finished = 0;
  runnable.resize(blockDim.x);
  std::iota(runnable.begin(), runnable.end(), 0);
  // In half the blocks the threads that ran last are favoured, so one warp gets far ahead.
  const size_t choice = shuffler() % 2 ? kWarp / 4 : kMostThreads;
  while (!runnable.empty() && fault.empty()) {
    std::swap(runnable.rbegin()[shuffler() % std::min(choice, runnable.size())], runnable.back());
    threadIdx.x = runnable.back();
    runnable.pop_back();
    switch_to(fibers[threadIdx.x], scheduler);
  }
  if (fault.empty() && finished != blockDim.x)
    fault = "deadlock: some threads never reach a barrier or a shuffle";
  // What no fence has ordered lands in the worst order: last first.
  for (unsigned thread = 0; thread < blockDim.x; ++thread) {
    std::vector<HostStore>& stores = fibers[thread].unfenced;
    if (!stores.empty()) stores.back().pause = true;
    host_stores->insert(host_stores->end(), stores.rbegin(), stores.rend());
    stores.clear();
  }
}

template <class Update>
unsigned atomic(unsigned* address, Update&& update) {
  give_way();
  const unsigned old = *address;
  *address = update(old);
  return old;
}

}  // namespace

void seed(uint64_t value) { shuffler.seed(value + 1); }

void claim_shared(void* memory, size_t bytes, uint64_t& last_block) {
  if (last_block == block_number) return;
  last_block = block_number;
  memset(memory, 0xff, bytes);  // NaN as a float, -1 as an integer
  if ((shared_bytes += bytes) > kMostSharedBytes)
    fail("a block uses more than 48 KB of shared memory");
}

std::string run_grid(const std::function<void()>& thread_body, dim3 grid, unsigned threads,
                     std::deque<HostStore>& in_flight) {
  body = &thread_body;
  host_stores = &in_flight;
  gridDim = grid;
  blockDim = threads;
  fault.clear();
  for (unsigned thread = 0; thread < threads; ++thread) {
    if (!fibers[thread].stack) start_fiber(thread);
  }
  std::vector<uint64_t> blocks(uint64_t{grid.x} * grid.y);
  std::iota(blocks.begin(), blocks.end(), 0);
  std::shuffle(blocks.begin(), blocks.end(), shuffler);
  for (size_t i = 0; i < blocks.size() && fault.empty(); ++i) {
    blockIdx = {unsigned(blocks[i] % grid.x), unsigned(blocks[i] / grid.x), 0};
    run_block();
  }
  if (!fault.empty()) {  // the fibers are stuck mid-kernel, so they start afresh
    for (Fiber& fiber : fibers) fiber.stack = nullptr;
    for (Barrier& barrier : warp_barriers) barrier.waiting.clear();
    block_barrier.waiting.clear();
  }
  return fault;
}

}  // namespace emulator

using namespace emulator;

int __syncthreads_or(int value) {
  unsigned& any = block_barrier.values[block_barrier.round % 2][0];
  any = (block_barrier.waiting.empty() ? 0 : any) | (value != 0);
  arrive(block_barrier, blockDim.x);
  return any;
}

unsigned __shfl_xor_sync(unsigned mask, unsigned value, int distance) {
  if (mask != 0xffffffffu || distance < 0 || distance >= int(kWarp))
    fail("a shuffle's mask or distance is wrong");
  Barrier& barrier = warp_barriers[threadIdx.x / kWarp];
  unsigned* const values = barrier.values[barrier.round % 2];
  values[threadIdx.x % kWarp] = value;
  arrive(barrier, kWarp);
  return values[threadIdx.x % kWarp ^ distance];
}

void __threadfence() { give_way(); }

void __threadfence_system() {
  std::vector<HostStore>& stores = fibers[threadIdx.x].unfenced;
  host_stores->insert(host_stores->end(), stores.begin(), stores.end());
  stores.clear();
  give_way();
}

unsigned atomicMax(unsigned* address, unsigned value) {
  return atomic(address, [=](unsigned old) { return std::max(old, value); });
}
unsigned atomicInc(unsigned* address, unsigned last) {
  return atomic(address, [=](unsigned old) { return old >= last ? 0 : old + 1; });
}
unsigned atomicExch(unsigned* address, unsigned value) {
  return atomic(address, [=](unsigned) { return value; });
}

uint4 __ldg(const uint4* address) {
  if (uintptr_t(address) % sizeof(uint4)) fail("misaligned address");
  uint4 value;
  memcpy(&value, address, sizeof(value));
  return value;
}

void pg::cuda::store_to_host(int64_t* address, int64_t value) {
  fibers[threadIdx.x].unfenced.push_back({address, value, false});
}

// The device sees its own earlier stores, whether or not the host has them yet.
int64_t pg::cuda::load_from_host(const int64_t* address) {
  const auto latest =
      std::find_if(host_stores->rbegin(), host_stores->rend(),
                   [&](const HostStore& store) { return store.address == address; });
  return latest == host_stores->rend() ? *address : latest->value;
}
