/* daemon.c - a real daemon inside the fuzzer's process. */
#include "tests/fuzz/harness/daemon.h"

#include <signal.h>
#include <unistd.h>

static struct kvp_daemon *running;
/* Not in the build folder, whose path may be too long for a socket. */
static char dir[] = "/tmp/kvpager-fuzz-XXXXXX";

static void stop(void)
{
	require_ok(kvp_daemon_stop(running));
	rmdir(dir);
}

/* Only a hang should time out, however busy the machine. */
struct kvp_daemon *daemon_start(void)
{
	char text[512], *argv[] = { "kvpagerd", "--config", NULL };
	struct kvp_settings *settings;
	int status;

	require(mkdtemp(dir));
	snprintf(text, sizeof(text),
		 "ram = 32M\nsocket = %s/native\nmetrics = %s/metrics\n"
		 "metrics-password = " METRICS_PASSWORD "\n"
		 "login-timeout = 1h\nstall-timeout = 1h\n"
		 "[tenant a]\nusers = %u\npassword = pa\n[tenant b]\npassword = pb\n",
		 dir, dir, geteuid());
	argv[2] = (char *)as_file(text, strlen(text));
	signal(SIGPIPE, SIG_IGN);
	require_ok(kvp_settings_load(ARRAY_SIZE(argv), argv, &settings, &status));
	require_ok(kvp_daemon_start(settings, &running));
	atexit(stop);
	return running;
}

struct kvp_peer *daemon_admit(struct kvp_daemon *daemon, enum kvp_protocol protocol,
			      bool is_stranger, int *fd)
{
	const struct kvp_address from = { .any.sa_family = is_stranger ? AF_INET : AF_UNIX };
	struct kvp_peer *peer;
	int ends[2];

	require(!socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0, ends));
	require_ok(kvp_roster_admit(daemon->roster, ends[0], &from, protocol, &peer));
	*fd = ends[1];
	return peer;
}
