// Device memory as blocks see it: a load may return any value that no fence has ruled out.
//
// Each word keeps its history for the length of a launch, and each block how far into it it must
// have seen. That knowledge travels only as CUDA promises: fence, store, load, fence.
#pragma once

#include <map>
#include <memory>
#include <random>
#include <unordered_map>
#include <vector>

namespace emulator {

using Word = unsigned long long;
using Knowledge = std::map<const Word*, size_t>;

struct Observer {
  Knowledge* block;                           // barriers share it among a block's threads
  std::shared_ptr<const Knowledge> released;  // at its last fence; its stores carry this
  Knowledge unacquired;                       // what its loads carried since then
};

class WeakMemory {
 public:
  void settle() { histories_.clear(); }

  Word load(Observer& observer, const Word* address, std::minstd_rand& shuffler);
  // An atomic acts on the latest value, and passes on what that one carried.
  void store(Observer& observer, Word* address, Word value, bool is_atomic);
  static void fence(Observer& observer);

 private:
  struct Version {
    Word value;
    std::shared_ptr<const Knowledge> carries;
  };

  std::vector<Version>& history_of(const Word* address);

  std::unordered_map<const Word*, std::vector<Version>> histories_;
};

}  // namespace emulator
