/* leak.c - preloaded, it makes any program leak slowly, so that the soak can be seen to fail. */
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>

#include "tests/scale/preload/each_second.h"

#define LOST_BYTES ((size_t)256 << 10)

static void *volatile lost;

static void each_second(void)
{
	lost = malloc(LOST_BYTES);
	if (lost)
		memset(lost, 1, LOST_BYTES);
	open("/dev/null", O_RDONLY | O_CLOEXEC);
}
