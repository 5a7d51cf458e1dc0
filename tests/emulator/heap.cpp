/*
 * heap.cpp - place device memory, and catch its misuse.
 *
 * Margins and freed blocks hold garbage, so a stray read spoils a result and a stray write
 * is found later; ASan finds both at once. The heap is one mapping of huge pages, since
 * its protection changes at every wait.
 */
#include <string.h>
#include <sys/mman.h>

#include <deque>
#include <map>

#include "tests/emulator/device.h"
#include "tests/emulator/memory.h"
#include "tests/emulator/sanitizers.h"

namespace emu
{

constexpr size_t MARGIN_BYTES = 256; /* also the alignment */
constexpr size_t HUGE_BYTES = 2 << 20;
constexpr size_t QUARANTINE_BYTES = 4 << 20;

struct heap_block {
	size_t len_bytes;
	bool usable;
};

struct heap_state {
	std::map<char *, heap_block> blocks;
	std::map<char *, size_t> holes;
	std::deque<char *> quarantine;
	std::map<const char *, size_t> pinned;
};

char *heap_base;
static size_t used_bytes, mapped_bytes, quarantined_bytes;
static bool is_open;
/* Never destroyed: other threads may outlive the exit handlers. */
static heap_state &heap = *new heap_state;

static size_t round_up(size_t value, size_t unit)
{
	return (value + unit - 1) / unit * unit;
}

static size_t span_of(size_t len_bytes)
{
	return round_up(len_bytes, MARGIN_BYTES) + 2 * MARGIN_BYTES;
}

static void protect(bool open)
{
	if (mapped_bytes && mprotect(heap_base, mapped_bytes, open ? PROT_READ | PROT_WRITE : 0))
		fault("cannot change the protection of %zu bytes", mapped_bytes);
	is_open = open;
}

void heap_open()
{
	if (!is_open)
		protect(true);
}

void heap_close()
{
	if (is_open)
		protect(false);
}

static void map_heap()
{
	char *base = (char *)mmap(nullptr, HEAP_BYTES + HUGE_BYTES, PROT_NONE,
				  MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);

	if (base == MAP_FAILED)
		fault("no addresses for device memory");
	heap_base = base + -(uintptr_t)base % HUGE_BYTES;
	madvise(heap_base, HEAP_BYTES, MADV_HUGEPAGE);
}

static char *grow(size_t span_bytes)
{
	size_t old_bytes = mapped_bytes;

	if (!heap_base)
		map_heap();
	if (span_bytes > HEAP_BYTES - used_bytes)
		return nullptr;
	heap_close();
	used_bytes += span_bytes;
	mapped_bytes = round_up(used_bytes, HUGE_BYTES);
	poison(heap_base + old_bytes, mapped_bytes - old_bytes);
	return heap_base + used_bytes - span_bytes;
}

static char *take_hole(size_t span_bytes)
{
	for (auto [start, hole_bytes] : heap.holes) {
		if (hole_bytes < span_bytes)
			continue;
		heap.holes.erase(start);
		if (hole_bytes > span_bytes)
			heap.holes[start + span_bytes] = hole_bytes - span_bytes;
		return start;
	}
	return grow(span_bytes);
}

static void add_hole(char *start, size_t span_bytes)
{
	auto hole = heap.holes.emplace(start, span_bytes).first;

	if (hole != heap.holes.begin())
		hole--;
	while (hole != heap.holes.end() && hole->first <= start) {
		auto next = heap.holes.find(hole->first + hole->second);

		if (next == heap.holes.end()) {
			hole++;
			continue;
		}
		hole->second += next->second;
		heap.holes.erase(next);
	}
}

char *heap_reserve(size_t len_bytes)
{
	char *start = len_bytes < HEAP_BYTES ? take_hole(span_of(len_bytes)) : nullptr;

	if (!start)
		return nullptr;
	heap.blocks[start + MARGIN_BYTES] = { len_bytes, false };
	return start + MARGIN_BYTES;
}

void heap_commit(char *base)
{
	heap_block &block = heap.blocks.at(base);
	size_t span_bytes = span_of(block.len_bytes);

	heap_open();
	unpoison(base - MARGIN_BYTES, span_bytes);
	memset(base - MARGIN_BYTES, GARBAGE, span_bytes);
	poison(base - MARGIN_BYTES, span_bytes);
	unpoison(base, block.len_bytes);
	block.usable = true;
}

static void end_quarantine()
{
	char *base = heap.quarantine.front();
	size_t span_bytes = span_of(heap.blocks.at(base).len_bytes);

	if (!HAS_ASAN && !is_garbage(base - MARGIN_BYTES, span_bytes))
		fault("device memory at %p was written after it was freed", base);
	heap.quarantine.pop_front();
	heap.blocks.erase(base);
	quarantined_bytes -= span_bytes;
	add_hole(base - MARGIN_BYTES, span_bytes);
}

void heap_release(char *base)
{
	heap_block &block = heap.blocks.at(base);

	if (!block.usable)
		fault("device memory at %p is freed before its stream has allocated it", base);
	heap_open();
	if (!is_garbage(base - MARGIN_BYTES, MARGIN_BYTES) ||
	    !is_garbage(base + block.len_bytes, MARGIN_BYTES))
		fault("something wrote outside the %zu bytes at %p", block.len_bytes, base);
	if (!HAS_ASAN)
		memset(base, GARBAGE, block.len_bytes);
	poison(base, round_up(block.len_bytes, MARGIN_BYTES));
	block.usable = false;
	while (quarantined_bytes > QUARANTINE_BYTES)
		end_quarantine();
	heap.quarantine.push_back(base);
	quarantined_bytes += span_of(block.len_bytes);
}

void need_reachable(const void *pointer, size_t len_bytes, const char *user)
{
	auto block = heap.blocks.upper_bound((char *)pointer);

	if (!len_bytes || is_pinned(pointer, len_bytes))
		return;
	if (block != heap.blocks.begin())
		block--;
	if (block == heap.blocks.end() ||
	    !is_within(pointer, len_bytes, block->first, block->second.len_bytes))
		fault("%s uses %zu bytes at %p, which are not in allocated device or pinned memory",
		      user, len_bytes, pointer);
	if (!block->second.usable)
		fault("%s uses %p before its stream has allocated it, or after it was freed", user,
		      pointer);
}

void pin(const void *base, size_t len_bytes)
{
	heap.pinned[(const char *)base] = len_bytes;
}

size_t unpin(const void *base)
{
	auto entry = heap.pinned.extract((const char *)base);

	return entry ? entry.mapped() : 0;
}

bool is_pinned(const void *pointer, size_t len_bytes)
{
	auto entry = heap.pinned.upper_bound((const char *)pointer);

	if (entry == heap.pinned.begin())
		return false;
	entry--;
	return is_within(pointer, len_bytes, entry->first, entry->second);
}

bool is_garbage(const char *bytes, size_t len_bytes)
{
	uint8_t common = GARBAGE;

	for (size_t i = 0; i < len_bytes; i++)
		common &= bytes[i];
	return common == GARBAGE;
}

} // namespace emu
