// A fiber for each thread. Blocks start in a shuffled order, and from one to eight are alive at
// once. A random block runs for a while, and in it a random runnable thread goes as far as its next
// barrier, shuffle, fence or atomic.
#include "grid.h"

#include <ucontext.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <numeric>
#include <random>
#include <utility>
#include <vector>

#include "cuda/platform.cuh"
#include "memory.h"

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#include <sanitizer/common_interface_defs.h>
#endif

dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {
namespace {

constexpr size_t kStackBytes = 128 << 10;
constexpr size_t kMostSharedBytes = 48 << 10;
constexpr unsigned kWarp = 32, kMostThreads = 1024, kMostBlocks = 8;
constexpr int kMostIdleSleeps = 100000;

struct Fiber {
  void* context[5];
  const void* stack = nullptr;
  size_t stack_bytes = 0;
  std::unique_ptr<char[]> memory;
  std::vector<HostStore> unfenced;
  Observer observer;
};

struct Barrier {
  std::vector<unsigned> waiting;
  unsigned round = 0;
  unsigned values[2][kWarp];  // two rounds, since a fast thread may start the next one
};

struct SharedVariable {
  const void* name;
  size_t bytes;
  std::unique_ptr<char[], decltype(&std::free)> memory;
};

struct Block {
  dim3 index;
  Fiber fibers[kMostThreads];
  Barrier barrier, warp_barriers[kMostThreads / kWarp];
  std::vector<unsigned> runnable;
  unsigned finished;
  size_t choice;  // how many of the latest runnable threads the next is drawn from
  std::vector<SharedVariable> shared;
  Knowledge knowledge;
};

Fiber scheduler;
Block blocks[kMostBlocks];
Block* block;  // the one that runs
WeakMemory memory;
bool is_asleep;
int idle_sleeps;
const std::function<void()>* body;
std::deque<HostStore>* host_stores;
std::string fault, deleted_fence;
std::minstd_rand shuffler;

Fiber& this_fiber() { return block->fibers[threadIdx.x]; }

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

void suspend() { switch_to(scheduler, this_fiber()); }

void give_way() {
  block->runnable.push_back(threadIdx.x);
  suspend();
}

void fiber_main() {
  after_switch(true);
  for (;;) {
    suspend();
    (*body)();
    ++block->finished;
  }
}

__attribute__((noipa, no_sanitize_address)) void start_fiber(Fiber& fiber) {
  if (!fiber.memory) fiber.memory.reset(new char[kStackBytes]);
#ifdef __SANITIZE_ADDRESS__
  __asan_unpoison_memory_region(fiber.memory.get(), kStackBytes);
#endif
  static ucontext_t context;
  getcontext(&context);
  fiber.stack = context.uc_stack.ss_sp = fiber.memory.get();
  // Stacks that all began at one offset in a page would share a few cache sets.
  fiber.stack_bytes = context.uc_stack.ss_size = kStackBytes - threadIdx.x % 64 * 192;
  makecontext(&context, fiber_main, 0);
  if (!__builtin_setjmp(scheduler.context)) {
    before_switch(fiber);
    setcontext(&context);
  }
  after_switch(false);
}

// Ends the launch: this thread is never resumed.
void fail(const std::string& message) {
  fault = message;
  suspend();
}

void arrive(Barrier& barrier, unsigned members) {
  barrier.waiting.push_back(threadIdx.x);
  if (barrier.waiting.size() == members) {
    block->runnable.insert(block->runnable.end(), barrier.waiting.begin(), barrier.waiting.end());
    barrier.waiting.clear();
    ++barrier.round;
    idle_sleeps = 0;
  }
  suspend();
}

void start_block(uint64_t number) {
  block->index = {unsigned(number % gridDim.x), unsigned(number / gridDim.x), 0};
  block->finished = 0;
  block->shared.clear();
  block->knowledge.clear();
  block->runnable.resize(blockDim.x);
  std::iota(block->runnable.begin(), block->runnable.end(), 0);
  // In half the blocks the threads that ran last are favoured, so one warp gets far ahead.
  block->choice = shuffler() % 2 ? kWarp / 4 : kMostThreads;
  for (threadIdx.x = 0; threadIdx.x < blockDim.x; ++threadIdx.x) {
    this_fiber().observer = {&block->knowledge, nullptr, {}};
    if (!this_fiber().stack) start_fiber(this_fiber());
  }
}

// False once the block has ended.
bool run_block_for(unsigned turns) {
  std::vector<unsigned>& runnable = block->runnable;
  blockIdx = block->index;
  for (is_asleep = false; turns > 0 && !is_asleep && !runnable.empty() && fault.empty(); --turns) {
    std::swap(runnable.rbegin()[shuffler() % std::min(block->choice, runnable.size())],
              runnable.back());
    threadIdx.x = runnable.back();
    runnable.pop_back();
    switch_to(this_fiber(), scheduler);
  }
  if (!runnable.empty() || !fault.empty()) return true;
  if (block->finished != blockDim.x)
    fault = "deadlock: some threads never reach a barrier or a shuffle";
  // What no fence has ordered lands in the worst order: last first.
  for (unsigned thread = 0; thread < blockDim.x; ++thread) {
    std::vector<HostStore>& stores = block->fibers[thread].unfenced;
    if (!stores.empty()) stores.back().pause = true;
    host_stores->insert(host_stores->end(), stores.rbegin(), stores.rend());
    stores.clear();
  }
  idle_sleeps = 0;
  return false;
}

// The fibers are stuck mid-kernel, so they start afresh.
void abandon_blocks() {
  for (Block& stuck : blocks) {
    for (Fiber& fiber : stuck.fibers) {
      fiber.stack = nullptr;
      fiber.unfenced.clear();
    }
    for (Barrier& barrier : stuck.warp_barriers) barrier.waiting.clear();
    stuck.barrier.waiting.clear();
  }
}

bool is_shared(const void* address) {
  return std::any_of(block->shared.begin(), block->shared.end(), [&](const SharedVariable& each) {
    return uintptr_t(address) - uintptr_t(each.memory.get()) < each.bytes;
  });
}

void require_aligned(const void* address, size_t bytes) {
  if (uintptr_t(address) % bytes) fail("misaligned address");
}

template <class Update>
Word atomic(Word* address, Update&& update) {
  require_aligned(address, sizeof(Word));
  give_way();
  const Word old = *address;
  if (is_shared(address)) {
    *address = update(old);
  } else {
    memory.store(this_fiber().observer, address, update(old), true);
  }
  return old;
}

bool is_deleted(const std::string& file, int line) {
  return !deleted_fence.empty() &&
         deleted_fence == file.substr(file.rfind('/') + 1) + ":" + std::to_string(line);
}

}  // namespace

void seed(uint64_t value) { shuffler.seed(value + 1); }

void delete_fence(const std::string& place) { deleted_fence = place; }

void* claim_shared(const void* name, size_t bytes, size_t alignment) {
  size_t total = bytes;
  for (const SharedVariable& variable : block->shared) {
    if (variable.name == name) return variable.memory.get();
    total += variable.bytes;
  }
  if (total > kMostSharedBytes) fail("a block uses more than 48 KB of shared memory");
  char* const memory = static_cast<char*>(std::aligned_alloc(alignment, bytes));
  block->shared.push_back({name, bytes, {memory, &std::free}});
  return memset(memory, 0xff, bytes);  // NaN as a float, -1 as an integer
}

std::string run_grid(const std::function<void()>& thread_body, dim3 grid, unsigned threads,
                     std::deque<HostStore>& in_flight) {
  body = &thread_body;
  host_stores = &in_flight;
  gridDim = grid;
  blockDim = threads;
  fault.clear();
  idle_sleeps = 0;
  std::vector<uint64_t> unstarted(uint64_t{grid.x} * grid.y);
  std::iota(unstarted.begin(), unstarted.end(), 0);
  std::shuffle(unstarted.begin(), unstarted.end(), shuffler);
  const size_t room = shuffler() % 2 ? kMostBlocks : 1 + shuffler() % kMostBlocks;
  std::vector<Block*> alive;
  for (; alive.size() < room && !unstarted.empty(); unstarted.pop_back()) {
    alive.push_back(block = blocks + alive.size());
    start_block(unstarted.back());
  }
  while (!alive.empty() && fault.empty()) {
    const auto chosen = alive.begin() + shuffler() % alive.size();
    block = *chosen;
    if (run_block_for(1u << shuffler() % 12)) continue;
    if (unstarted.empty()) {
      alive.erase(chosen);
    } else {
      start_block(unstarted.back());
      unstarted.pop_back();
    }
  }
  if (!fault.empty()) abandon_blocks();
  block = nullptr;
  memory.settle();
  return fault;
}

}  // namespace emulator

using namespace emulator;

// The kernels are compiled with -fsanitize=alignment, which calls this for any load or store that
// its type's alignment forbids. A card would end the launch in the same way.
extern "C" void __ubsan_handle_type_mismatch_v1(void*, void*) {
  if (!block) std::abort();
  fail("misaligned address");
}

int __syncthreads_or(int value) {
  Barrier& barrier = block->barrier;
  unsigned& any = barrier.values[barrier.round % 2][0];
  any = (barrier.waiting.empty() ? 0 : any) | (value != 0);
  arrive(barrier, blockDim.x);
  return any;
}

// Every lane's value, once all have come.
static const unsigned* share_in_warp(unsigned mask, unsigned value) {
  if (mask != 0xffffffffu) fail("a shuffle's mask is wrong");
  Barrier& barrier = block->warp_barriers[threadIdx.x / kWarp];
  unsigned* const values = barrier.values[barrier.round % 2];
  values[threadIdx.x % kWarp] = value;
  arrive(barrier, kWarp);
  return values;
}

unsigned __shfl_xor_sync(unsigned mask, unsigned value, int distance) {
  if (distance < 0 || distance >= int(kWarp)) fail("a shuffle's distance is wrong");
  const unsigned* const values = share_in_warp(mask, value);
  return values[threadIdx.x % kWarp ^ distance];
}

unsigned __shfl_down_sync(unsigned mask, unsigned value, unsigned distance) {
  const unsigned* const values = share_in_warp(mask, value);
  return threadIdx.x % kWarp + distance < kWarp ? values[threadIdx.x % kWarp + distance] : value;
}

int __any_sync(unsigned mask, int value) {
  const unsigned* const values = share_in_warp(mask, value);
  return std::any_of(values, values + kWarp, [](unsigned each) { return each != 0; });
}

void __nanosleep(unsigned) {
  if (++idle_sleeps == kMostIdleSleeps) fail("deadlock: blocks wait for one that cannot start");
  is_asleep = true;
  give_way();
}

void __threadfence(const char* file, int line) {
  if (!is_deleted(file, line)) WeakMemory::fence(this_fiber().observer);
  give_way();
}

void __threadfence_system(const char* file, int line) {
  if (is_deleted(file, line)) return;
  std::vector<HostStore>& stores = this_fiber().unfenced;
  host_stores->insert(host_stores->end(), stores.begin(), stores.end());
  stores.clear();
  __threadfence(file, line);
}

Word atomicAdd(Word* address, Word value) {
  return atomic(address, [=](Word old) { return old + value; });
}
// These two are used where no other block reads the result.
unsigned atomicAdd(unsigned* address, unsigned value) {
  give_way();
  return std::exchange(*address, *address + value);
}
double atomicAdd(double* address, double value) {
  give_way();
  return std::exchange(*address, *address + value);
}
Word atomicMax(Word* address, Word value) {
  return atomic(address, [=](Word old) { return std::max(old, value); });
}
Word atomicOr(Word* address, Word value) {
  return atomic(address, [=](Word old) { return old | value; });
}

uint4 __ldg(const uint4* address) {
  require_aligned(address, sizeof(uint4));
  uint4 value;
  memcpy(&value, address, sizeof(value));
  return value;
}

Word pg::cuda::load_relaxed(const Word* address) {
  require_aligned(address, sizeof(Word));
  return is_shared(address) ? *address : memory.load(this_fiber().observer, address, shuffler);
}

void pg::cuda::store_relaxed(Word* address, Word value) {
  require_aligned(address, sizeof(Word));
  give_way();
  memory.store(this_fiber().observer, address, value, false);
}

void pg::cuda::store_to_host(int64_t* address, int64_t value) {
  require_aligned(address, sizeof(int64_t));
  this_fiber().unfenced.push_back({address, value, false});
}

// The device sees its own earlier stores, whether or not the host has them yet.
int64_t pg::cuda::load_from_host(const int64_t* address) {
  const auto latest =
      std::find_if(host_stores->rbegin(), host_stores->rend(),
                   [&](const HostStore& store) { return store.address == address; });
  return latest == host_stores->rend() ? *address : latest->value;
}
