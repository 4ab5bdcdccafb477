#include "cpu/simd/kernels.h"

namespace pg::cpu::PG_ISA {

extern const Kernels kKernels = {rejects_any,

                                 cross_entropy_forward, cross_entropy_backward,
                                 binary_cross_entropy_forward, binary_cross_entropy_backward};

}  // namespace pg::cpu::PG_ISA
