/* intrinsics.h - CUDA's barriers, warp operations and atomics, as far as the kernels use them. */
#ifndef KVP_TESTS_EMULATOR_INTRINSICS_H
#define KVP_TESTS_EMULATOR_INTRINSICS_H

#include <string.h>

#include <type_traits>

#include "tests/emulator/device.h"

namespace emu
{

template <typename T> using same = std::common_type_t<T>;

template <typename T> static inline uint64_t to_word(T value)
{
	uint64_t word = 0;

	static_assert(sizeof(value) <= sizeof(word), "a lane passes at most 8 bytes");
	memcpy(&word, &value, sizeof(value));
	return word;
}

template <typename T> static inline T from_word(uint64_t word)
{
	T value;

	memcpy((void *)&value, &word, sizeof(value));
	return value;
}

/* Nothing else runs meanwhile. The accesses are atomic for TSan's sake. */
template <typename T, typename Change> static inline T update(T *target, Change change)
{
	T before, after;

	__atomic_load(target, &before, __ATOMIC_RELAXED);
	after = change(before);
	__atomic_store(target, &after, __ATOMIC_RELAXED);
	return before;
}

} // namespace emu

static inline void __syncthreads(emu::place at = {})
{
	emu::sync_block(at);
}

static inline void __syncwarp(uint32_t mask = emu::ALL_LANES, emu::place at = {})
{
	emu::sync_warp(mask, at);
}

template <typename T>
static inline T __shfl_sync(uint32_t mask, T value, uint32_t lane, emu::place at = {})
{
	return emu::from_word<T>(
		emu::shuffle(mask, emu::to_word(value), lane % emu::WARP_LANES, at));
}

template <typename T>
static inline T __shfl_xor_sync(uint32_t mask, T value, uint32_t flip, emu::place at = {})
{
	return __shfl_sync(mask, value, emu::lane_index() ^ flip, at);
}

static inline uint32_t __ballot_sync(uint32_t mask, int predicate, emu::place at = {})
{
	return emu::ballot(mask, predicate, at);
}

static inline int __any_sync(uint32_t mask, int predicate, emu::place at = {})
{
	return emu::ballot(mask, predicate, at) != 0;
}

static inline int __all_sync(uint32_t mask, int predicate, emu::place at = {})
{
	return emu::ballot(mask, !predicate, at) == 0;
}

#define KVP_EMU_ATOMIC(name, result) \
	template <typename T> static inline T name(T *target, emu::same<T> value) \
	{ \
		return emu::update(target, [=](T old) { return (T)(result); }); \
	}

KVP_EMU_ATOMIC(atomicAdd, old + value)
KVP_EMU_ATOMIC(atomicAnd, (old & value))
KVP_EMU_ATOMIC(atomicOr, old | value)

#endif
