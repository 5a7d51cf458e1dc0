/* memory.h - which memory the device can reach. All of it is under the runtime's lock. */
#ifndef KVP_TESTS_EMULATOR_MEMORY_H
#define KVP_TESTS_EMULATOR_MEMORY_H

#include <stddef.h>
#include <stdint.h>

/* The file that this is linked into, which has the kernels' constants and static variables. */
extern "C" __attribute__((visibility("hidden"))) char __ehdr_start[], _end[];

namespace emu
{

/* In every byte, it is NaN in each float format and an address that faults. */
constexpr uint8_t GARBAGE = 0xff;
constexpr size_t HEAP_BYTES = (size_t)64 << 30;

static inline bool is_within(const void *pointer, size_t len_bytes, const void *base,
			     size_t base_bytes)
{
	size_t offset = (uintptr_t)pointer - (uintptr_t)base;

	return offset <= base_bytes && len_bytes <= base_bytes - offset;
}

static inline bool is_in_image(const void *pointer)
{
	return is_within(pointer, 1, __ehdr_start, _end - __ehdr_start);
}

/* Device memory is one range of addresses, which faults while it is closed. */
extern char *heap_base;

static inline bool is_device(const void *pointer)
{
	return heap_base && is_within(pointer, 1, heap_base, HEAP_BYTES);
}

void heap_open();
void heap_close();
/* A block has its address from heap_reserve() on, but is usable only from heap_commit() on. */
char *heap_reserve(size_t len_bytes);
void heap_commit(char *base);
void heap_release(char *base);
/* Ends the process unless the bytes are in one usable block or one pinned allocation. */
void need_reachable(const void *pointer, size_t len_bytes, const char *user);

void pin(const void *base, size_t len_bytes);
/* Returns the length, or 0 if nothing was pinned at @base. */
size_t unpin(const void *base);
bool is_pinned(const void *pointer, size_t len_bytes);

static inline bool is_global(const void *pointer)
{
	return is_device(pointer) || is_pinned(pointer, 1);
}

bool is_garbage(const char *bytes, size_t len_bytes);

} // namespace emu

#endif
