/* pages.c - anonymous memory that direct I/O and devices can use. */
#include "base/pages.h"

#include <sys/mman.h>
#include <unistd.h>

#include "base/util.h"

#define HUGE_PAGE_BYTES (2 * MIB)

/* Huge pages make direct I/O several times faster, and spare the kernels TLB misses. */
void *kvp_pages_map(size_t len_bytes)
{
	size_t spare_bytes = len_bytes >= HUGE_PAGE_BYTES ? HUGE_PAGE_BYTES : 0;
	size_t head_bytes = 0;
	char *base;

	len_bytes = kvp_round_up(len_bytes, sysconf(_SC_PAGESIZE));
	base = mmap(NULL, len_bytes + spare_bytes, PROT_READ | PROT_WRITE,
		    MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	if (base == MAP_FAILED)
		return NULL;
	if (spare_bytes) {
		head_bytes = -(uintptr_t)base % HUGE_PAGE_BYTES;
		if (head_bytes)
			munmap(base, head_bytes);
		munmap(base + head_bytes + len_bytes, spare_bytes - head_bytes);
		madvise(base + head_bytes, len_bytes, MADV_HUGEPAGE);
	}
	/* A fork() during a direct read could leave the data with the child. */
	madvise(base + head_bytes, len_bytes, MADV_DONTFORK);
	return base + head_bytes;
}
