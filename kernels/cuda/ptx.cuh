/*
 * ptx.cuh - all that the kernels need beyond plain C++ and CUDA's intrinsics.
 *
 * With KVP_CUDA_MODEL defined, a model that was included first supplies the same
 * names, so the kernels also compile for the CPU. The whole warp calls each matrix
 * operation. With g = lane / 4 and t = lane % 4, the fragments of D = A B + D are:
 *
 *	a[r]	row g + 8 (r % 2), columns 2t + 8 (r / 2) and the next	of 16 x 16
 *	b[r]	column g, rows 2t + 8r and the next			of 16 x 8
 *	d[r]	row g + 8 (r / 2), column 2t + r % 2			of 16 x 8
 */
#ifndef KVP_KERNELS_CUDA_PTX_CUH
#define KVP_KERNELS_CUDA_PTX_CUH

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>
#include <stdint.h>

#ifndef KVP_CUDA_MODEL

/* The type of a kernel's parameter that is read in place, with no copy for each thread. */
#define KVP_CONSTANT(...) const __grid_constant__ __VA_ARGS__

/* Unlike <<<>>>, returns this launch's own error. Every device allows 48 KiB of shared memory. */
template <typename... Params, typename... Args>
static inline cudaError_t kvp_launch(void (*kernel)(Params...), dim3 grid, dim3 block,
				     size_t shared_bytes, cudaStream_t stream, const Args &...args)
{
	cudaLaunchConfig_t config = { grid, block, shared_bytes, stream, nullptr, 0 };

	return cudaLaunchKernelEx(&config, kernel, args...);
}

/* The block's dynamic shared memory, aligned to 128. */
static __device__ __forceinline__ char *kvp_shared_memory()
{
	extern __shared__ __align__(128) char kvp_shared_bytes[];

	return kvp_shared_bytes;
}

static __device__ __forceinline__ uint32_t kvp_shared_address(const void *pointer)
{
	return (uint32_t)__cvta_generic_to_shared(pointer);
}

/* 16 aligned bytes from global to shared memory. They arrive by the wait for their group. */
static __device__ __forceinline__ void kvp_copy_async(void *to, const void *from)
{
	asm volatile("cp.async.cg.shared.global [%0], [%1], 16;"
		     :
		     : "r"(kvp_shared_address(to)), "l"(__cvta_generic_to_global(from))
		     : "memory");
}

/* Makes a group of this thread's copies since the last. */
static __device__ __forceinline__ void kvp_copy_commit()
{
	asm volatile("cp.async.commit_group;" : : : "memory");
}

/* Waits for all of this thread's groups but the newest @nr_left. Others need a barrier too. */
template <int nr_left> static __device__ __forceinline__ void kvp_copy_wait()
{
	asm volatile("cp.async.wait_group %0;" : : "n"(nr_left) : "memory");
}

/*
 * Four 8 x 8 matrices of 16-bit elements from shared memory. Lane 8m + i gives the
 * address of row i of matrix m. out[m] is column g, rows 2t and the next.
 */
static __device__ __forceinline__ void kvp_load_transposed(uint32_t (&out)[4], const void *row)
{
	asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
		     : "=r"(out[0]), "=r"(out[1]), "=r"(out[2]), "=r"(out[3])
		     : "r"(kvp_shared_address(row))
		     : "memory");
}

/* From row g, columns 2t and the next, of an 8 x 8 matrix to column g, rows 2t and the next. */
static __device__ __forceinline__ uint32_t kvp_transpose(uint32_t pair)
{
	asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
	return pair;
}

static __device__ __forceinline__ void kvp_mma_f16(float (&d)[4], const uint32_t (&a)[4],
						   const uint32_t (&b)[2])
{
	asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
		     "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
		     : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
		     : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}

static __device__ __forceinline__ void kvp_mma_bf16(float (&d)[4], const uint32_t (&a)[4],
						    const uint32_t (&b)[2])
{
	asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
		     "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
		     : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
		     : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}

/* (@word & @mask) | @bits. With two constants, the compiler would take two instructions. */
static __device__ __forceinline__ uint32_t kvp_and_or(uint32_t word, uint32_t mask, uint32_t bits)
{
	asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(word) : "r"(mask), "r"(bits));
	return word;
}

/* 2^x to about 2 ulp. Results below 2^-126 are 0. */
static __device__ __forceinline__ float kvp_exp2(float x)
{
	asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
	return x;
}

#endif
#endif
