#include "cpu/isa.h"

#include <atomic>
#include <stdexcept>

namespace pg::cpu {

namespace baseline {
extern const Kernels kKernels;
}
namespace avx2 {
extern const Kernels kKernels;
}
namespace avx512 {
extern const Kernels kKernels;
}

namespace {

struct Isa {
  const char* name;
  const Kernels* kernels;
};

std::vector<Isa> detect() {
  std::vector<Isa> found;
#ifdef PG_X86_ISAS
  __builtin_cpu_init();
  // Every processor with AVX2 and FMA also has F16C.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
      found.push_back({"avx512", &avx512::kKernels});
    }
    found.push_back({"avx2", &avx2::kKernels});
  }
#endif
#if defined(__aarch64__)
  found.push_back({"neon", &baseline::kKernels});
#else
  found.push_back({"baseline", &baseline::kKernels});
#endif
  return found;
}

const std::vector<Isa> usable = detect();
std::atomic<const Isa*> current{&usable.front()};

}  // namespace

std::vector<std::string> usable_isas() {
  std::vector<std::string> names;
  for (const Isa& isa : usable) names.emplace_back(isa.name);
  return names;
}

const char* current_isa() { return current.load()->name; }

void select_isa(const std::string& name) {
  std::string choices;
  for (const Isa& isa : usable) {
    if (name == isa.name) return current.store(&isa);
    choices += std::string(choices.empty() ? "" : ", ") + isa.name;
  }
  throw std::invalid_argument("PYGUARD_ISA is '" + name + "', but this processor runs: " + choices);
}

const Kernels& kernels() { return *current.load()->kernels; }

}  // namespace pg::cpu
