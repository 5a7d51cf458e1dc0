/*
 * blas.c - matrix products by cuBLAS, which is loaded when the first one is asked for.
 *
 * It takes some 200 MB of RAM, and decode needs it only for latent pages.
 */
#include "pager/cuda/blas.h"

#include <dlfcn.h>
#include <stdlib.h>

#include "pager/cuda/memory.h"

#define QUOTED(number) #number
#define NUMBERED(name, number) name QUOTED(number)
#ifndef KVP_CUBLAS_FILE
#define KVP_CUBLAS_FILE NUMBERED("libcublas.so.", CUBLAS_VER_MAJOR)
#endif
#define PATH_VARIABLE "KVPAGER_CUBLAS"

/* One serves every stream, by G1. */
#define WORKSPACE_BYTES (8 * MIB)

struct kvp_blas {
	__typeof__(cublasCreate_v2) *create;
	__typeof__(cublasDestroy_v2) *destroy;
	__typeof__(cublasSetStream_v2) *set_stream;
	__typeof__(cublasSetWorkspace_v2) *set_workspace;
	__typeof__(cublasSetMathMode) *set_math_mode;
	__typeof__(cublasGemmStridedBatchedEx) *gemm;
	__typeof__(cublasGetStatusName) *status_name;

	cublasHandle_t handle;
	void *workspace;
	bool is_bound;
	struct kvp_lane lane; /* that it is bound to */
};

static bool find_calls(struct kvp_blas *blas, void *library)
{
	const struct {
		const char *name;
		void *pointer;
	} calls[] = {
		{ "cublasCreate_v2", &blas->create },
		{ "cublasDestroy_v2", &blas->destroy },
		{ "cublasSetStream_v2", &blas->set_stream },
		{ "cublasSetWorkspace_v2", &blas->set_workspace },
		{ "cublasSetMathMode", &blas->set_math_mode },
		{ "cublasGemmStridedBatchedEx", &blas->gemm },
		{ "cublasGetStatusName", &blas->status_name },
	};

	for (size_t i = 0; i < ARRAY_SIZE(calls); i++) {
		void *address = dlsym(library, calls[i].name);

		if (!address)
			return false;
		memcpy(calls[i].pointer, &address, sizeof(address));
	}
	return true;
}

static cudaError_t load(struct kvp_op *op)
{
	const char *path = secure_getenv(PATH_VARIABLE);
	struct kvp_blas *blas = calloc(1, sizeof(*blas));
	void *library;

	if (!blas)
		return cudaErrorMemoryAllocation;
	library = dlopen(path && *path ? path : KVP_CUBLAS_FILE,
			 RTLD_NOW | RTLD_LOCAL | RTLD_NODELETE);
	if (library && find_calls(blas, library)) {
		op->gpu->blas = blas;
	} else {
		op->gpu->device.set_error(
			"a prefill or a latent page needs cuBLAS, which cannot be loaded: %.300s; "
			"install it, or give its path in " PATH_VARIABLE,
			dlerror());
		op->blas_failed = true;
		free(blas);
	}
	if (library)
		dlclose(library);
	return op->gpu->blas ? cudaSuccess : cudaErrorSharedObjectInitFailed;
}

static cublasStatus_t bind(struct kvp_blas *blas, const struct kvp_lane *lane)
{
	cublasStatus_t status = blas->handle ? CUBLAS_STATUS_SUCCESS : blas->create(&blas->handle);

	if (blas->is_bound && blas->lane.is_callers == lane->is_callers &&
	    blas->lane.id == lane->id && blas->lane.stream == lane->stream)
		return status;
	if (!status)
		status = blas->set_math_mode(blas->handle,
					     CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION);
	if (!status)
		status = blas->set_stream(blas->handle, lane->stream);
	/* Setting the stream drops the workspace. */
	if (!status)
		status = blas->set_workspace(blas->handle, blas->workspace, WORKSPACE_BYTES);
	blas->is_bound = !status;
	blas->lane = *lane;
	return status;
}

static cublasStatus_t multiply(const struct kvp_blas *blas, const struct kvp_gemm *gemm)
{
	return blas->gemm(blas->handle, gemm->transpose_a, gemm->transpose_b, gemm->m, gemm->n,
			  gemm->k, &gemm->alpha, gemm->a, gemm->input_type, gemm->a_pitch,
			  gemm->a_stride, gemm->b, gemm->input_type, gemm->b_pitch, gemm->b_stride,
			  &gemm->beta, gemm->c, gemm->output_type, gemm->c_pitch, gemm->c_stride,
			  gemm->nr_batches, CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT);
}

cudaError_t kvp_blas_gemm(struct kvp_cuda_queue *queue, const struct kvp_gemm *gemm)
{
	struct kvp_op *op = container_of(queue, struct kvp_op, queue);
	struct kvp_gpu *gpu = op->gpu;
	cudaError_t error = gpu->blas ? cudaSuccess : load(op);
	cublasStatus_t status;

	if (!error && !gpu->blas->workspace)
		error = kvp_op_alloc(op, WORKSPACE_BYTES, &gpu->blas->workspace);
	if (error)
		return error;
	status = bind(gpu->blas, &op->lane);
	if (!status)
		status = multiply(gpu->blas, gemm);
	if (!status)
		return cudaSuccess;
	gpu->device.set_error("cuda:%u failed to multiply: %s", gpu->device.index,
			      gpu->blas->status_name(status));
	op->blas_failed = true;
	return status == CUBLAS_STATUS_ALLOC_FAILED ? cudaErrorMemoryAllocation : cudaErrorUnknown;
}

void kvp_blas_close(struct kvp_gpu *gpu)
{
	struct kvp_blas *blas = gpu->blas;

	if (!blas)
		return;
	if (blas->handle) {
		/* G4: the stream that it has may be gone. */
		blas->set_stream(blas->handle, gpu->timeline.stream);
		blas->destroy(blas->handle);
	}
	kvp_gpu_release(gpu, blas->workspace);
	free(blas);
}
