/* intrinsics.h - CUDA's barriers, warp operations, atomics and cache hints, for the model. */
#ifndef KVP_TESTS_EMULATOR_INTRINSICS_H
#define KVP_TESTS_EMULATOR_INTRINSICS_H

#include <string.h>

#include <type_traits>

#include "tests/emulator/device.h"

constexpr int warpSize = emu::WARP_LANES;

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

/* A lane that is past the end of its group of @width keeps its own value. */
template <typename T>
static inline T shuffle_within(uint32_t mask, T value, int64_t from, int width, place at)
{
	uint32_t lane = lane_index();

	if (from < 0 || from > (lane | (width - 1)))
		from = lane;
	return from_word<T>(shuffle(mask, to_word(value), from, at));
}

template <typename T, typename Fold>
static inline T reduce(uint32_t mask, T value, Fold fold, place at)
{
	uint64_t words[WARP_LANES];
	uint32_t others = gather(mask, to_word(value), words, at) & ~(1u << lane_index());

	for (; others; others &= others - 1)
		value = fold(value, from_word<T>(words[__builtin_ctz(others)]));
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
	emu::sync_block(false, at);
}

static inline int __syncthreads_count(int predicate, emu::place at = {})
{
	return emu::sync_block(predicate, at);
}

static inline int __syncthreads_or(int predicate, emu::place at = {})
{
	return emu::sync_block(predicate, at) != 0;
}

static inline int __syncthreads_and(int predicate, emu::place at = {})
{
	return emu::sync_block(!predicate, at) == 0;
}

static inline void __syncwarp(uint32_t mask = emu::ALL_LANES, emu::place at = {})
{
	emu::sync_warp(mask, at);
}

/* Threads take turns, so every store is visible at once. */
static inline void __threadfence()
{
}

[[noreturn]] static inline void __trap(emu::place at = {})
{
	emu::fault("%s:%d: the kernel trapped", at.file, at.line);
}

template <typename T>
static inline T __shfl_sync(uint32_t mask, T value, int lane, int width = warpSize,
			    emu::place at = {})
{
	return emu::shuffle_within(mask, value, (emu::lane_index() & -width) | (lane & (width - 1)),
				   width, at);
}

template <typename T>
static inline T __shfl_xor_sync(uint32_t mask, T value, int flip, int width = warpSize,
				emu::place at = {})
{
	return emu::shuffle_within(mask, value, emu::lane_index() ^ (flip & 31), width, at);
}

template <typename T>
static inline T __shfl_down_sync(uint32_t mask, T value, uint32_t delta, int width = warpSize,
				 emu::place at = {})
{
	return emu::shuffle_within(mask, value, emu::lane_index() + (delta & 31), width, at);
}

template <typename T>
static inline T __shfl_up_sync(uint32_t mask, T value, uint32_t delta, int width = warpSize,
			       emu::place at = {})
{
	uint32_t lane = emu::lane_index();

	delta &= 31;
	return emu::shuffle_within(mask, value, lane % width < delta ? lane : lane - delta, width,
				   at);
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

template <typename T>
static inline uint32_t __match_any_sync(uint32_t mask, T value, emu::place at = {})
{
	uint64_t words[emu::WARP_LANES];
	uint32_t lanes = emu::gather(mask, emu::to_word(value), words, at);

	for (uint32_t lane = 0; lane < emu::WARP_LANES; lane++)
		if ((lanes >> lane & 1) && words[lane] != emu::to_word(value))
			lanes &= ~(1u << lane);
	return lanes;
}

#define KVP_EMU_REDUCTION(name, result) \
	template <typename T> static inline T name(uint32_t mask, T value, emu::place at = {}) \
	{ \
		return emu::reduce( \
			mask, value, [](T a, T b) { return (T)(result); }, at); \
	}

KVP_EMU_REDUCTION(__reduce_add_sync, (uint32_t)a + (uint32_t)b)
KVP_EMU_REDUCTION(__reduce_min_sync, a < b ? a : b)
KVP_EMU_REDUCTION(__reduce_max_sync, a < b ? b : a)
KVP_EMU_REDUCTION(__reduce_and_sync, (a & b))
KVP_EMU_REDUCTION(__reduce_or_sync, a | b)

#define KVP_EMU_ATOMIC(name, result) \
	template <typename T> static inline T name(T *target, emu::same<T> value) \
	{ \
		return emu::update(target, [=]([[maybe_unused]] T old) { return (T)(result); }); \
	}

KVP_EMU_ATOMIC(atomicAdd, old + value)
KVP_EMU_ATOMIC(atomicExch, value)
KVP_EMU_ATOMIC(atomicMin, old < value ? old : value)
KVP_EMU_ATOMIC(atomicMax, old < value ? value : old)
KVP_EMU_ATOMIC(atomicAnd, (old & value))
KVP_EMU_ATOMIC(atomicOr, old | value)
KVP_EMU_ATOMIC(atomicInc, old < value ? old + 1 : 0)

template <typename T> static inline T atomicCAS(T *target, emu::same<T> wanted, emu::same<T> value)
{
	return emu::update(target, [=](T old) { return old == wanted ? value : old; });
}

template <typename T> static inline T __ldg(const T *from)
{
	emu::need_global(from);
	return *from;
}

template <typename T> static inline void __stcs(T *to, emu::same<T> value)
{
	emu::need_global(to);
	*to = value;
}

#define __ldcs __ldg
#define __ldcg __ldg
#define __stcg __stcs

#endif
