// The kernels in cpu/simd/ are compiled once per instruction set; one set is chosen at run time.
#pragma once

#include <string>
#include <vector>

#include "cpu/simd/kernels.h"

namespace pg::cpu {

// The instruction sets that were built and that this processor runs, best first.
std::vector<std::string> usable_isas();
const char* current_isa();
// Throws std::invalid_argument for a name that is not usable.
void select_isa(const std::string& name);

const Kernels& kernels();

}  // namespace pg::cpu
