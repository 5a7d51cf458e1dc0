/*
 * reach.cpp - stop a kernel that follows a pointer into ordinary host memory.
 *
 * Under ASan, kernels call a function for each load and store, and the linker sends those
 * calls here first.
 */
#include "tests/emulator/block.h"
#include "tests/emulator/memory.h"
#include "tests/emulator/sanitizers.h"

#if KVP_EMU_ASAN

extern "C" void __sanitizer_print_stack_trace();

namespace emu
{

static bool is_on_chip(const void *pointer)
{
	return (uintptr_t)pointer - (uintptr_t)on_chip < sizeof(chip);
}

__attribute__((noinline)) static void need_pinned(const void *pointer, size_t len_bytes)
{
	if (is_in_image(pointer) || is_pinned(pointer, len_bytes))
		return;
	__sanitizer_print_stack_trace();
	fault("a kernel uses %p, which is not in device or pinned memory", pointer);
}

/* The host code beside the kernels comes here too, on another stack. */
static inline void check_reach(const void *pointer, size_t len_bytes)
{
	if (is_on_chip(__builtin_frame_address(0)) && !is_on_chip(pointer) && !is_device(pointer))
		need_pinned(pointer, len_bytes);
}

static inline bool is_plainly_sound(const void *pointer, size_t len_bytes)
{
	return (is_on_chip(pointer) || is_device(pointer)) && is_unpoisoned(pointer, len_bytes);
}

} // namespace emu

#define WRAP(name, len_bytes) \
	extern "C" void __real___asan_##name(const void *pointer, size_t given_bytes); \
	__attribute__((noinline)) static void judge_##name(const void *pointer, \
							   size_t given_bytes) \
	{ \
		emu::check_reach(pointer, len_bytes); \
		__real___asan_##name(pointer, given_bytes); \
	} \
	extern "C" void __wrap___asan_##name(const void *pointer, size_t given_bytes) \
	{ \
		if (!emu::is_plainly_sound(pointer, len_bytes)) \
			judge_##name(pointer, given_bytes); \
	}
#define WRAP_BOTH(suffix, len_bytes) WRAP(load##suffix, len_bytes) WRAP(store##suffix, len_bytes)

WRAP_BOTH(1, 1)
WRAP_BOTH(2, 2)
WRAP_BOTH(4, 4)
WRAP_BOTH(8, 8)
WRAP_BOTH(16, 16)
WRAP_BOTH(N, given_bytes)

#endif
