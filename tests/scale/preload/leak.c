/* leak.c - preloaded, it makes any program leak slowly, so that the soak can be seen to fail. */
#include <dlfcn.h>
#include <fcntl.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#define LOST_BYTES ((size_t)256 << 10)

static void *volatile lost;

/* Once a second, in whichever thread asks for the time. A thread of its own would be noticed. */
int clock_gettime(clockid_t clock, struct timespec *now)
{
	static int (*_Atomic real)(clockid_t clock, struct timespec * now);
	static _Atomic time_t last_second;
	int result;

	if (!real)
		real = dlsym(RTLD_NEXT, "clock_gettime");
	result = real(clock, now);
	if (result || clock != CLOCK_MONOTONIC ||
	    atomic_exchange(&last_second, now->tv_sec) == now->tv_sec)
		return result;
	lost = malloc(LOST_BYTES);
	if (lost)
		memset(lost, 1, LOST_BYTES);
	open("/dev/null", O_RDONLY | O_CLOEXEC);
	return result;
}
