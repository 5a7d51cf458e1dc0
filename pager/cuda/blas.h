/* blas.h - matrix products by cuBLAS, which is loaded when the first one is asked for. */
#ifndef KVP_PAGER_CUDA_BLAS_H
#define KVP_PAGER_CUDA_BLAS_H

#include "pager/cuda/op.h"

/* As struct kvp_cuda_queue has it, for the queue of an op. */
cudaError_t kvp_blas_gemm(struct kvp_cuda_queue *queue, const struct kvp_gemm *gemm);

/* All work must have ended. */
void kvp_blas_close(struct kvp_gpu *gpu);

#endif
