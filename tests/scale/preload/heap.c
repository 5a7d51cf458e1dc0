/* heap.c - preloaded, it tells the soak how many bytes malloc() keeps free, in $SOAK_HEAPS/PID. */
#include <limits.h>
#include <malloc.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "tests/scale/preload/each_second.h"

/* The number is a link's target: a file would take a descriptor, and those are counted too. */
static void each_second(void)
{
	const char *folder = getenv("SOAK_HEAPS");
	char path[PATH_MAX], draft[PATH_MAX], number[24];

	if (!folder)
		return;
	snprintf(path, sizeof(path), "%s/%d", folder, getpid());
	snprintf(draft, sizeof(draft), "%s/%d.new", folder, getpid());
	snprintf(number, sizeof(number), "%zu", mallinfo2().fordblks);
	if (!symlink(number, draft))
		rename(draft, path);
}
