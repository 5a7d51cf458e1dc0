/* main.c - run the daemon until a signal stops it. */
#include <signal.h>
#include <sodium.h>
#include <sys/stat.h>

#include "base/error.h"
#include "base/util.h"
#include "cli/exit.h"
#include "daemon/change.h"
#include "daemon/log.h"
#include "daemon/notify.h"
#include "daemon/plan.h"

static int complain(int exit_status)
{
	kvp_log("%s", kvp_error_message());
	return exit_status;
}

static int check(struct kvp_settings *settings)
{
	struct kvp_plan plan;
	int err = kvp_plan_make(settings, &plan);

	if (!err)
		kvp_plan_print(settings, &plan, stdout);
	kvp_settings_free(settings);
	return err ? complain(KVP_EXIT_FAILURE) : KVP_EXIT_OK;
}

/* They wait until the daemon has started. */
static void hold_signals(sigset_t *signals)
{
	static const int awaited[] = { SIGTERM, SIGINT, SIGHUP };

	sigemptyset(signals);
	for (size_t i = 0; i < ARRAY_SIZE(awaited); i++)
		sigaddset(signals, awaited[i]);
	sigprocmask(SIG_BLOCK, signals, NULL);
	signal(SIGPIPE, SIG_IGN);
	signal(SIGXFSZ, SIG_IGN);
}

static int serve(struct kvp_settings *settings, int argc, char **argv)
{
	struct kvp_daemon *daemon;
	sigset_t signals;
	int number;

	hold_signals(&signals);
	umask(0077);
	if (kvp_daemon_start(settings, &daemon))
		return complain(KVP_EXIT_FAILURE);
	kvp_log("ready");
	kvp_notify("READY=1");
	while (!sigwait(&signals, &number) && number == SIGHUP)
		kvp_change_reload(daemon, argc, argv);
	kvp_log("stopping");
	kvp_notify("STOPPING=1");
	if (kvp_daemon_stop(daemon))
		return KVP_EXIT_FAILURE;
	kvp_log("stopped");
	return KVP_EXIT_OK;
}

int main(int argc, char **argv)
{
	struct kvp_settings *settings;
	int status = KVP_EXIT_OK;

	if (sodium_init() < 0) {
		kvp_log("libsodium did not start");
		return KVP_EXIT_FAILURE;
	}
	if (kvp_settings_load(argc, argv, &settings, &status))
		return complain(KVP_EXIT_USAGE);
	if (settings)
		status = settings->only_checks ? check(settings) : serve(settings, argc, argv);
	if (fflush(stdout) || ferror(stdout)) {
		kvp_log("cannot write to standard output");
		return KVP_EXIT_FAILURE;
	}
	return status;
}
