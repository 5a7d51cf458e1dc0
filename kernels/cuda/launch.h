/*
 * launch.h - queue the CUDA kernels. Each does what its namesake on the CPU does.
 *
 * The structs are in host memory, and are consumed before a call returns. Every
 * pointer in them, but for a piece's unit, is one that the device can follow:
 * tables, the scales that their extras name, RoPE, first_visible and sink logits too.
 */
#ifndef KVP_KERNELS_CUDA_LAUNCH_H
#define KVP_KERNELS_CUDA_LAUNCH_H

#include <cublas_api.h>
#include <cuda_runtime_api.h>

/* For cudaGetDriverEntryPointByVersion(), and for kernels with over 4 KiB of parameters. */
#if CUDART_VERSION < 12050
#error "kvpager needs the toolkit of CUDA 12.5 or later"
#endif

#ifdef __cplusplus
extern "C" {
#endif

#include "kernels/algebra.h"
#include "kernels/attention.h"
#include "kernels/copy.h"

/* The arguments of cublasGemmStridedBatchedEx(), with f32 sums and no narrower step in them. */
struct kvp_gemm {
	cublasOperation_t transpose_a;
	cublasOperation_t transpose_b;
	int m, n, k;
	float alpha, beta;
	const void *a, *b;
	void *c;
	cudaDataType_t input_type, output_type;
	int a_pitch, b_pitch, c_pitch;
	long long a_stride, b_stride, c_stride;
	int nr_batches;
};

/* Where work goes. One thread at a time uses it, with its device current. */
struct kvp_cuda_queue {
	cudaStream_t stream;
	uint32_t nr_multiprocessors;
	/*
	 * Gives what is too large for a kernel's parameters a place on the device, aligned
	 * to 16, for the kernels that are launched before the next upload. At most
	 * KVP_CUDA_UPLOAD_BYTES.
	 */
	cudaError_t (*upload)(struct kvp_cuda_queue *queue, const void *data, size_t len_bytes,
			      const void **out);
	/* Loads cuBLAS the first time. The queue remembers why it failed, if it does. */
	cudaError_t (*gemm)(struct kvp_cuda_queue *queue, const struct kvp_gemm *gemm);
};

#define KVP_CUDA_UPLOAD_BYTES (64 * 1024)

/*
 * Gathers and scatters. With @nr_blocks not 0, leaves the rest of the device to other work.
 * A single copy needs no upload, so an upload may be one.
 */
cudaError_t kvp_cuda_copy(struct kvp_cuda_queue *queue, const struct kvp_copy *copies,
			  uint32_t nr_copies, uint32_t nr_blocks);

/* No two of the @ios write the same page. */
cudaError_t kvp_cuda_store(struct kvp_cuda_queue *queue, const struct kvp_layout *layout,
			   const struct kvp_page_io *ios, uint32_t nr_ios);
cudaError_t kvp_cuda_load(struct kvp_cuda_queue *queue, const struct kvp_layout *layout,
			  const struct kvp_page_io *ios, uint32_t nr_ios);
/* Quantizes and compacts. Moves into one page are neighbours, and none reads such a page. */
cudaError_t kvp_cuda_move(struct kvp_cuda_queue *queue, const struct kvp_layout *layout,
			  const struct kvp_move *moves, uint32_t nr_moves);

/* Both depend on the unit alone, so that a batch or a budget changes no bit of a decode. */
uint32_t kvp_cuda_lanes(const struct kvp_attn *attn, const struct kvp_attn_unit *unit,
			uint32_t nr_threads);
/* A multiple of 256, as is the state's address. The state starts as garbage. */
size_t kvp_cuda_state_bytes(const struct kvp_attn *attn, const struct kvp_attn_unit *unit);
cudaError_t kvp_cuda_accumulate(struct kvp_cuda_queue *queue, const struct kvp_attn *attn,
				const struct kvp_attn_piece *pieces, uint32_t nr_pieces);
cudaError_t kvp_cuda_finish(struct kvp_cuda_queue *queue, const struct kvp_attn *attn,
			    const struct kvp_attn_unit *units, uint32_t nr_units);

/* Each has at least one row. */
cudaError_t kvp_cuda_multiply(struct kvp_cuda_queue *queue, const struct kvp_product *product);
cudaError_t kvp_cuda_turn(struct kvp_cuda_queue *queue, const struct kvp_turning *turning);
cudaError_t kvp_cuda_merge(struct kvp_cuda_queue *queue, const struct kvp_merger *merger);

/* The benchmarks' measure of memory bandwidth: reads @len_bytes, a multiple of 16. */
cudaError_t kvp_cuda_read(struct kvp_cuda_queue *queue, const void *from, size_t len_bytes);

#ifdef __cplusplus
}
#endif

#endif
