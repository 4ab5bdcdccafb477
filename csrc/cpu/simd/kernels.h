// What each instruction set provides. A kernel works through [begin, begin + count) on one thread.
#pragma once

#include "core/scan.h"

namespace pg::cpu {

struct Kernels {
  bool (*rejects_any)(const Scan&, int64_t begin, int64_t count);
  Findings (*describe)(const Scan&, int64_t begin, int64_t count);
};

#ifdef PG_ISA
namespace PG_ISA {

bool rejects_any(const Scan&, int64_t begin, int64_t count);
Findings describe(const Scan&, int64_t begin, int64_t count);

}  // namespace PG_ISA
#endif

}  // namespace pg::cpu
