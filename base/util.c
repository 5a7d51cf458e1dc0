/* util.c - small helpers that every layer uses. */
#include "base/util.h"

#include <signal.h>
#include <stdio.h>
#include <time.h>

#include "base/error.h"

uint64_t kvp_now_ns(void)
{
	struct timespec now;

	clock_gettime(CLOCK_MONOTONIC, &now);
	return (uint64_t)now.tv_sec * 1000000000 + (uint64_t)now.tv_nsec;
}

bool kvp_wait_until(pthread_cond_t *cond, pthread_mutex_t *lock, uint64_t limit_ns)
{
	const struct timespec limit = kvp_timespec(limit_ns);

	return !pthread_cond_clockwait(cond, lock, CLOCK_MONOTONIC, &limit);
}

struct kvp_size_text kvp_size_format(uint64_t bytes)
{
	static const char *const units[] = { "B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB" };
	struct kvp_size_text size;
	double value = (double)bytes;
	size_t unit = 0;

	for (; value >= 1024; unit++)
		value /= 1024;
	snprintf(size.text, sizeof(size.text), "%.*f %s", unit ? 1 : 0, value, units[unit]);
	return size;
}

int kvp_thread_start(pthread_t *thread, const char *name, void *(*run)(void *), void *arg)
{
	sigset_t all, saved;
	int err;

	sigfillset(&all);
	pthread_sigmask(SIG_SETMASK, &all, &saved);
	err = pthread_create(thread, NULL, run, arg);
	pthread_sigmask(SIG_SETMASK, &saved, NULL);
	if (err)
		return kvp_fail(-err, "cannot start thread %s: %s", name, kvp_strerror(-err));
	pthread_setname_np(*thread, name);
	return 0;
}
