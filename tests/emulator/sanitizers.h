/*
 * sanitizers.h - what the emulator tells ASan and TSan.
 *
 * The code that runs between a kernel's threads is not instrumented: TSan would take
 * its bookkeeping for races. KVP_EMU_ASAN and KVP_EMU_TSAN say what the rest has.
 */
#ifndef KVP_TESTS_EMULATOR_SANITIZERS_H
#define KVP_TESTS_EMULATOR_SANITIZERS_H

#include <stddef.h>
#include <stdint.h>

extern "C" {
void __asan_poison_memory_region(const volatile void *base, size_t len_bytes);
void __asan_unpoison_memory_region(const volatile void *base, size_t len_bytes);
void __asan_loadN(const void *base, size_t len_bytes);
void __asan_storeN(const void *base, size_t len_bytes);
void __sanitizer_start_switch_fiber(void **fake_stack, const void *bottom, size_t len_bytes);
void __sanitizer_finish_switch_fiber(void *fake_stack, const void **bottom, size_t *len_bytes);
void __tsan_read_range(const void *base, size_t len_bytes);
void __tsan_write_range(const void *base, size_t len_bytes);
void __tsan_acquire(void *token);
void __tsan_release(void *token);
void *__tsan_get_current_fiber();
void *__tsan_create_fiber(unsigned flags);
void __tsan_switch_to_fiber(void *fiber, unsigned flags);
}

namespace emu
{

constexpr bool HAS_ASAN = KVP_EMU_ASAN;
constexpr bool HAS_TSAN = KVP_EMU_TSAN;

static inline void poison(const void *base, size_t len_bytes)
{
	if constexpr (HAS_ASAN)
		__asan_poison_memory_region(base, len_bytes);
}

static inline void unpoison(const void *base, size_t len_bytes)
{
	if constexpr (HAS_ASAN)
		__asan_unpoison_memory_region(base, len_bytes);
}

/* A quick look at ASan's shadow, which spares most accesses a call. If false, ASan must judge. */
static inline bool is_unpoisoned([[maybe_unused]] const void *base,
				 [[maybe_unused]] size_t len_bytes)
{
#ifdef __x86_64__
	auto shadow = [=](size_t at) {
		return ((const uint8_t *)0x7fff8000)[((uintptr_t)base + at) >> 3];
	};

	return len_bytes - 1 < 16 &&
	       !(shadow(0) | shadow(len_bytes - 1) | (len_bytes > 8 ? shadow(8) : 0));
#else
	return false;
#endif
}

static inline void note_read(const void *base, size_t len_bytes)
{
	if constexpr (HAS_ASAN) {
		if (!is_unpoisoned(base, len_bytes))
			__asan_loadN(base, len_bytes);
	}
	if constexpr (HAS_TSAN)
		__tsan_read_range(base, len_bytes);
}

static inline void note_write(const void *base, size_t len_bytes)
{
	if constexpr (HAS_ASAN) {
		if (!is_unpoisoned(base, len_bytes))
			__asan_storeN(base, len_bytes);
	}
	if constexpr (HAS_TSAN)
		__tsan_write_range(base, len_bytes);
}

/* What a thread did before it released @token comes before what follows an acquire. */
static inline void release(void *token)
{
	if constexpr (HAS_TSAN)
		__tsan_release(token);
}

static inline void acquire(void *token)
{
	if constexpr (HAS_TSAN)
		__tsan_acquire(token);
}

} // namespace emu

#endif
