/* model.h - included first, lets a C++ compiler build CUDA source. It stands in for ptx.cuh. */
#ifndef KVP_TESTS_EMULATOR_MODEL_H
#define KVP_TESTS_EMULATOR_MODEL_H

#define KVP_CUDA_MODEL

/* One block runs at a time. By the tag, shared.ld gathers these variables to be spoiled. */
#define __shared__ static __attribute__((abi_tag("kvp_shared")))
#define __launch_bounds__(...)

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <tuple>
#include <type_traits>

#include "tests/emulator/arithmetic.h"
#include "tests/emulator/device.h"
#include "tests/emulator/intrinsics.h"

#define __noinline__ __attribute__((noinline))
#define KVP_EMU_AXES(of) (uint3{ emu::of(0), emu::of(1), emu::of(2) })
#define threadIdx KVP_EMU_AXES(thread_index)
#define blockIdx KVP_EMU_AXES(block_index)
#define blockDim KVP_EMU_AXES(block_size)
#define gridDim KVP_EMU_AXES(grid_size)

#define KVP_CONSTANT(...) const __VA_ARGS__ &

template <typename... Params, typename... Args>
static inline cudaError_t kvp_launch(void (*kernel)(Params...), dim3 grid, dim3 block,
				     size_t shared_bytes, cudaStream_t stream, const Args &...args)
{
	static_assert((std::is_trivially_copy_constructible_v<std::decay_t<Params>> && ...),
		      "a kernel's arguments are copied as bytes");
	using values = std::tuple<std::decay_t<Params>...>;
	const values arguments(args...);
	auto call = [](const void *function, const void *copy) {
		std::apply((void (*)(Params...))function, *(const values *)copy);
	};

	return emu::launch({ (const void *)kernel, call, &arguments, sizeof(arguments) }, grid,
			   block, shared_bytes, stream);
}

static inline char *kvp_shared_memory()
{
	return emu::shared_memory();
}

static inline uint32_t kvp_shared_address(const void *pointer)
{
	return emu::shared_address(pointer);
}

static inline void kvp_copy_async(void *to, const void *from, emu::place at = {})
{
	emu::copy_async(to, from, at);
}

static inline void kvp_copy_commit()
{
	emu::copy_commit();
}

template <int nr_left> static inline void kvp_copy_wait(emu::place at = {})
{
	emu::copy_wait(nr_left, at);
}

static inline void kvp_load_transposed(uint32_t (&out)[4], const void *row, emu::place at = {})
{
	emu::load_transposed(out, row, at);
}

static inline uint32_t kvp_transpose(uint32_t pair, emu::place at = {})
{
	return emu::transpose(pair, at);
}

static inline void kvp_mma_f16(float (&d)[4], const uint32_t (&a)[4], const uint32_t (&b)[2],
			       emu::place at = {})
{
	emu::multiply(d, a, b, false, at);
}

static inline void kvp_mma_bf16(float (&d)[4], const uint32_t (&a)[4], const uint32_t (&b)[2],
				emu::place at = {})
{
	emu::multiply(d, a, b, true, at);
}

static inline uint32_t kvp_and_or(uint32_t word, uint32_t mask, uint32_t bits)
{
	return (word & mask) | bits;
}

static inline float kvp_exp2(float x)
{
	return x < -126 ? 0 : exp2f(x);
}

#endif
