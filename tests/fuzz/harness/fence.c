/*
 * fence.c - keep an input from reaching anything outside the process.
 *
 * The linker sends the product's calls of these functions here. So no name from an input is
 * looked up, no path from one is opened, and nothing is connected to.
 */
#include <arpa/inet.h>
#include <grp.h>
#include <netdb.h>
#include <pwd.h>
#include <time.h>

#include "cli/text_file.h"
#include "pager/client/address.h"
#include "tests/fuzz/harness/fuzz.h"

__typeof__(getaddrinfo) __wrap_getaddrinfo, __real_getaddrinfo;
__typeof__(getpwnam) __wrap_getpwnam;
__typeof__(getgrnam) __wrap_getgrnam;
__typeof__(kvp_password_file_read) __wrap_kvp_password_file_read;
__typeof__(kvp_address_dial) __wrap_kvp_address_dial;
__typeof__(clock_gettime) __wrap_clock_gettime, __real_clock_gettime;

int fence_dialled_fd = -1;

int __wrap_getaddrinfo(const char *host, const char *port, const struct addrinfo *hints,
		       struct addrinfo **out)
{
	struct addrinfo numeric = *hints;
	struct in6_addr address;

	/* The flag is not enough: "*" gives two addresses, which glibc ranks by connecting. */
	if (inet_pton(AF_INET, host, &address) != 1 && inet_pton(AF_INET6, host, &address) != 1)
		return EAI_NONAME;
	numeric.ai_flags |= AI_NUMERICHOST | AI_NUMERICSERV;
	return __real_getaddrinfo(host, port, &numeric, out);
}

struct passwd *__wrap_getpwnam(const char *name)
{
	static struct passwd alice = { .pw_uid = 1000, .pw_dir = "/home/alice" };

	return strcmp(name, "alice") ? NULL : &alice;
}

struct group *__wrap_getgrnam(const char *name)
{
	static struct group staff = { .gr_gid = 50 };

	return strcmp(name, "staff") ? NULL : &staff;
}

/* Each file holds its own path. */
int __wrap_kvp_password_file_read(const char *path, char **out)
{
	*out = strdup(path);
	require(*out);
	return 0;
}

int __wrap_kvp_address_dial(const struct kvp_address *address, int *fd)
{
	(void)address;
	if (fence_dialled_fd < 0)
		return kvp_fail(-ECONNREFUSED, "cannot connect: nothing listens");
	*fd = fence_dialled_fd;
	fence_dialled_fd = -1;
	return 0;
}

/* The wall clock stands still, so that expiry gives an input the same replies every time. */
int __wrap_clock_gettime(clockid_t clock, struct timespec *now)
{
	if (clock != CLOCK_REALTIME)
		return __real_clock_gettime(clock, now);
	*now = (struct timespec){ .tv_sec = 1700000000 };
	return 0;
}
