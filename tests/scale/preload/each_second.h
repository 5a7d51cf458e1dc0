/* each_second.h - have a preloaded library's each_second() called by any program that keeps time.
 */
#ifndef KVP_TESTS_SCALE_PRELOAD_EACH_SECOND_H
#define KVP_TESTS_SCALE_PRELOAD_EACH_SECOND_H

#include <dlfcn.h>
#include <errno.h>
#include <stdatomic.h>
#include <time.h>

static void each_second(void);

/* In whichever thread asks for the time. A thread of its own would be noticed. */
int clock_gettime(clockid_t clock, struct timespec *now)
{
	static int (*_Atomic real)(clockid_t clock, struct timespec * now);
	static _Atomic time_t last_second;
	int result, former_errno;

	if (!real)
		real = dlsym(RTLD_NEXT, "clock_gettime");
	result = real(clock, now);
	if (result || clock != CLOCK_MONOTONIC || last_second == now->tv_sec ||
	    atomic_exchange(&last_second, now->tv_sec) == now->tv_sec)
		return result;
	former_errno = errno;
	each_second();
	errno = former_errno;
	return 0;
}

#endif
