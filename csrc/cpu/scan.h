#pragma once

#include "core/scan.h"

namespace pg::cpu {

// The index of the first scan that rejects an element, or -1.
int64_t first_rejecting(const Scan* scans, int64_t count, int threads);

Findings describe(const Scan& scan, int threads);

}  // namespace pg::cpu
