// The part of CUDA's driver API that csrc/cuda/ uses.
#pragma once

enum CUresult { CUDA_SUCCESS = 0, CUDA_ERROR_INVALID_CONTEXT = 201 };
using CUdevice = int;
using CUcontext = struct CUctx_st*;
