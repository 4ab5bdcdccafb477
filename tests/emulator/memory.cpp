#include "memory.h"

#include <algorithm>

namespace emulator {
namespace {

void learn(Knowledge& knowledge, const Knowledge* news) {
  if (!news) return;
  for (const auto& [address, version] : *news)
    knowledge[address] = std::max(knowledge[address], version);
}

}  // namespace

std::vector<WeakMemory::Version>& WeakMemory::history_of(const Word* address) {
  std::vector<Version>& history = histories_[address];
  if (history.empty()) history.push_back({*address, nullptr});
  return history;
}

Word WeakMemory::load(Observer& observer, const Word* address, std::minstd_rand& shuffler) {
  const std::vector<Version>& history = history_of(address);
  size_t& version = (*observer.block)[address];
  if (shuffler() % 2) version = history.size() - 1;  // else the stalest that is allowed
  learn(observer.unacquired, history[version].carries.get());
  return history[version].value;
}

void WeakMemory::store(Observer& observer, Word* address, Word value, bool is_atomic) {
  std::vector<Version>& history = history_of(address);
  std::shared_ptr<const Knowledge> carries = observer.released;
  if (const Knowledge* earlier = history.back().carries.get(); is_atomic && earlier) {
    learn(observer.unacquired, earlier);
    auto both = std::make_shared<Knowledge>(*earlier);
    learn(*both, carries.get());
    carries = both;
  }
  (*observer.block)[address] = history.size();
  history.push_back({* address = value, carries});
}

void WeakMemory::fence(Observer& observer) {
  learn(*observer.block, &observer.unacquired);
  observer.released = std::make_shared<Knowledge>(*observer.block);
}

}  // namespace emulator
