#include "cpu/simd/kernels.h"

namespace pg::cpu::PG_ISA {

extern const Kernels kKernels = {rejects_any,           sift,
                                 cross_entropy_forward, cross_entropy_backward,
                                 two_classes_forward,   two_classes_backward,
                                 pointwise_forward,     pointwise_backward,
                                 segmentation_forward,  segmentation_backward};

}  // namespace pg::cpu::PG_ISA
