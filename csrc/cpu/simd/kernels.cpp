#include "cpu/simd/kernels.h"

namespace pg::cpu::PG_ISA {

extern const Kernels kKernels = {rejects_any, describe};

}  // namespace pg::cpu::PG_ISA
