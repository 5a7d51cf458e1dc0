/* shared.cpp - shared memory, and the asynchronous copies into it. */
#include <string.h>

#include "tests/emulator/block.h"
#include "tests/emulator/memory.h"
#include "tests/emulator/sanitizers.h"

extern "C" char kvp_emu_shared_start[], kvp_emu_shared_end[];

namespace emu
{

constexpr size_t COPY_BYTES = 16;
constexpr size_t GUARD_BYTES = 256;

static size_t shared_bytes;
static struct {
	uint32_t nr_issued, nr_delivered, nr_groups;
} progress[MAX_THREADS];

char *shared_memory()
{
	return on_chip->shared;
}

/*
 * The static variables of all kernels lie together, so only a launch's first block finds
 * them spoiled. ASan's gaps between them rule out memset().
 */
void spoil_shared(size_t dynamic_bytes, bool static_too)
{
	char *base = shared_memory();

	if (static_too) {
		for (char *at = kvp_emu_shared_start; at < kvp_emu_shared_end; at += 8)
			*(volatile uint64_t *)at = UINT64_MAX;
	}
	shared_bytes = dynamic_bytes;
	unpoison(base - GUARD_BYTES, shared_bytes + 2 * GUARD_BYTES);
	memset(base - GUARD_BYTES, GARBAGE, shared_bytes + 2 * GUARD_BYTES);
	poison(on_chip->before_shared, sizeof(on_chip->before_shared));
	poison(base + shared_bytes,
	       static_too ? sizeof(on_chip->shared) - shared_bytes : 2 * GUARD_BYTES);
}

void check_shared_margins()
{
	if (!is_garbage(shared_memory() - GUARD_BYTES, GUARD_BYTES) ||
	    !is_garbage(shared_memory() + shared_bytes, GUARD_BYTES))
		fault("a kernel wrote outside its %zu bytes of shared memory", shared_bytes);
}

static bool is_dynamic(const void *pointer, size_t len_bytes)
{
	return is_within(pointer, len_bytes, shared_memory(), shared_bytes);
}

uint32_t shared_address(const void *pointer)
{
	if (is_dynamic(pointer, 0))
		return (const char *)pointer - shared_memory();
	return MAX_SHARED_BYTES + ((const char *)pointer - kvp_emu_shared_start);
}

static void need_aligned(const void *pointer, size_t len_bytes, place at)
{
	if ((uintptr_t)pointer % len_bytes)
		fault("%s:%d: %p is not aligned to %zu", at.file, at.line, pointer, len_bytes);
}

void need_shared(const void *pointer, size_t len_bytes, place at)
{
	need_aligned(pointer, len_bytes, at);
	if (!is_dynamic(pointer, len_bytes) &&
	    !is_within(pointer, len_bytes, kvp_emu_shared_start,
		       kvp_emu_shared_end - kvp_emu_shared_start))
		fault("%s:%d: %p is not in shared memory", at.file, at.line, pointer);
}

static void need_global(const void *pointer, place at)
{
	if (!is_global(pointer))
		fault("%s:%d: %p is not in global memory", at.file, at.line, pointer);
}

void forget_copies()
{
	progress[thread_number()] = {};
}

void copy_async(void *to, const void *from, place at)
{
	auto &mine = progress[thread_number()];

	need_shared(to, COPY_BYTES, at);
	need_aligned(from, COPY_BYTES, at);
	need_global(from, at);
	if (mine.nr_issued - mine.nr_delivered == MAX_COPIES)
		fault("%s:%d: a thread has %u copies in flight", at.file, at.line, MAX_COPIES);
	note_read(from, COPY_BYTES);
	note_write(to, COPY_BYTES);
	__builtin_memset(to, GARBAGE, COPY_BYTES);
	on_chip->copies[thread_number()][mine.nr_issued++ % MAX_COPIES] = { to, from,
									    mine.nr_groups };
}

void copy_commit()
{
	progress[thread_number()].nr_groups++;
}

void copy_wait(uint32_t nr_left, place at)
{
	auto &mine = progress[thread_number()];

	if (is_skipped(KVP_EMU_COPY_WAIT, at))
		return;
	for (; mine.nr_delivered != mine.nr_issued; mine.nr_delivered++) {
		const async_copy &copy =
			on_chip->copies[thread_number()][mine.nr_delivered % MAX_COPIES];

		if (copy.group + nr_left >= mine.nr_groups)
			break;
		note_write(copy.to, COPY_BYTES);
		__builtin_memcpy(copy.to, copy.from, COPY_BYTES);
	}
}

} // namespace emu
