/* daemon.c - start and stop the daemon's parts. */
#include "daemon/daemon.h"

#include <errno.h>
#include <inttypes.h>
#include <libgen.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#include "base/error.h"
#include "base/util.h"
#include "cli/folders.h"
#include "daemon/http.h"
#include "daemon/log.h"
#include "daemon/plan.h"

static uint64_t to_ns(double seconds)
{
	return (uint64_t)(seconds * 1e9);
}

/* The default may be in /tmp, where anyone could have made its folder first. */
static int check_default_folder(const struct kvp_address *address)
{
	struct kvp_address_text path = kvp_address_format(address);
	const char *folder = dirname(path.text);
	struct stat info;

	if (lstat(folder, &info) || !info.st_uid || info.st_uid == geteuid())
		return 0;
	return kvp_fail(-EPERM, "%s, the default socket's folder, is uid %u's; give --socket",
			folder, info.st_uid);
}

static int open_endpoints(struct kvp_daemon *daemon)
{
	const struct kvp_settings *settings = daemon->settings;
	const struct kvp_socket_access *access = &settings->socket_access;
	int err = settings->socket ? 0 : check_default_folder(&settings->socket_address);

	if (!err)
		err = kvp_endpoint_open(&settings->socket_address, access,
					&daemon->endpoints[KVP_PROTOCOL_NATIVE]);
	if (!err && settings->resp)
		err = kvp_endpoint_open(&settings->resp_address, access,
					&daemon->endpoints[KVP_PROTOCOL_RESP]);
	if (!err && settings->metrics)
		err = kvp_endpoint_open(&settings->metrics_address, access,
					&daemon->metrics_endpoint);
	return err;
}

static void announce_tenant(const struct kvp_tenant *tenant, const char *disk_dir)
{
	struct kvp_stats stats = KVP_INIT(kvp_stats);

	if (!disk_dir || kvp_pager_stats(tenant->pager, &stats)) {
		kvp_log("tenant \"%s\": %s of RAM, and no disk", tenant->name,
			kvp_size_format(tenant->ram_bytes).text);
		return;
	}
	kvp_log("tenant \"%s\": %s of RAM, and %s in %s with %" PRIu64 " blocks (%s, %s I/O)",
		tenant->name, kvp_size_format(tenant->ram_bytes).text,
		kvp_size_format(stats.store_size_bytes).text, disk_dir, stats.store_blocks,
		stats.io_engine, stats.direct_io ? "direct" : "buffered");
}

static int open_tenant(struct kvp_daemon *daemon, const struct kvp_plan *plan, uint32_t index)
{
	const struct kvp_settings *settings = daemon->settings;
	const struct kvp_remote_config remote = { .url = settings->remote_url,
						  .timeout_ns = to_ns(settings->remote_seconds) };
	struct kvp_folder folder;
	const struct kvp_tenant_config config = {
		.name = settings->tenants[index].name,
		.ram_bytes = plan->shares[KVP_RESOURCE_RAM][index],
		.disk_dir = settings->disk_dir ? folder.path : NULL,
		.disk_bytes = plan->shares[KVP_RESOURCE_DISK][index],
		.replacement = settings->replacement,
		.io_engine = settings->io_engine,
		.remote = settings->remote_url ? &remote : NULL,
	};
	int err = config.disk_dir ? kvp_folder_of(settings->disk_dir, config.name, &folder) : 0;

	if (!err)
		err = kvp_tenant_open(&config, &daemon->tenants[index]);
	if (err)
		return err;
	daemon->nr_tenants++;
	kvp_roster_add(daemon->roster, daemon->tenants[index],
		       plan->shares[KVP_RESOURCE_CONNECTIONS][index]);
	announce_tenant(daemon->tenants[index], config.disk_dir);
	return 0;
}

static void announce(const char *what, const struct kvp_endpoint *endpoint)
{
	if (endpoint->is_open)
		kvp_log("serving %s on %s", what, kvp_address_format(&endpoint->address).text);
}

/* The sockets come first, so that a second daemon goes no further. Clients queue meanwhile. */
static int start(struct kvp_daemon *daemon)
{
	const struct kvp_settings *settings = daemon->settings;
	const struct kvp_server_config servers = { .tenants = daemon->tenants,
						   .nr_tenants = settings->nr_tenants,
						   .stall_ns = to_ns(settings->stall_seconds) };
	struct kvp_plan plan;
	int err = open_endpoints(daemon);

	if (!err)
		err = kvp_plan_make(settings, &plan);
	if (!err)
		err = kvp_roster_open(daemon, plan.lobby_size, to_ns(settings->login_seconds),
				      &daemon->roster);
	for (uint32_t i = 0; !err && i < settings->nr_tenants; i++)
		err = open_tenant(daemon, &plan, i);
	if (err)
		return err;
	kvp_roster_set_access(daemon->roster, settings->tenants);
	err = kvp_listener_start(daemon->roster, daemon->endpoints, &servers, &daemon->listener);
	if (!err && settings->metrics)
		err = kvp_http_start(daemon, &settings->metrics_secret, &daemon->http);
	if (err)
		return err;
	announce("the native protocol", &daemon->endpoints[KVP_PROTOCOL_NATIVE]);
	announce("RESP", &daemon->endpoints[KVP_PROTOCOL_RESP]);
	announce("metrics", &daemon->metrics_endpoint);
	return 0;
}

int kvp_daemon_start(struct kvp_settings *settings, struct kvp_daemon **out)
{
	struct kvp_daemon *daemon = calloc(1, sizeof(*daemon));
	struct kvp_first_error failure = { 0 };
	struct timespec now;

	if (!daemon) {
		kvp_settings_free(settings);
		return kvp_fail(-ENOMEM, "the system refused memory for the daemon");
	}
	clock_gettime(CLOCK_REALTIME, &now);
	daemon->started_unix_ms = (uint64_t)now.tv_sec * 1000 + now.tv_nsec / 1000000;
	daemon->started_ns = kvp_now_ns();
	daemon->settings = settings;
	pthread_mutex_init(&daemon->change_lock, NULL);
	kvp_first_error_note(&failure, start(daemon));
	if (failure.err)
		kvp_daemon_stop(daemon);
	else
		*out = daemon;
	return kvp_first_error_raise(&failure);
}

struct closing {
	struct kvp_tenant *tenant;
	pthread_t thread;
	bool has_thread;
	struct kvp_first_error failure;
};

static void *close_tenant(void *arg)
{
	struct closing *closing = arg;

	kvp_first_error_note(&closing->failure, kvp_tenant_close(closing->tenant));
	return NULL;
}

/* Side by side: whoever stops the daemon may not wait long, and one tenant may be slow. */
static int close_tenants(struct kvp_daemon *daemon)
{
	struct closing closings[KVP_MAX_TENANTS];
	const uint32_t nr_tenants = daemon->nr_tenants;
	int err = 0;

	for (uint32_t i = 0; i < nr_tenants; i++) {
		closings[i] = (struct closing){ .tenant = daemon->tenants[i] };
		closings[i].has_thread = !kvp_thread_start(&closings[i].thread, "kvp-closer",
							   close_tenant, &closings[i]);
	}
	for (uint32_t i = 0; i < nr_tenants; i++) {
		if (closings[i].has_thread)
			pthread_join(closings[i].thread, NULL);
		else
			close_tenant(&closings[i]);
		if (!closings[i].failure.err)
			continue;
		err = closings[i].failure.err;
		kvp_log("tenant \"%s\": the last flush failed: %s",
			daemon->settings->tenants[i].name, closings[i].failure.message);
	}
	return err;
}

int kvp_daemon_stop(struct kvp_daemon *daemon)
{
	int err;

	kvp_http_stop(daemon->http);
	kvp_listener_stop(daemon->listener);
	for (int i = 0; i < KVP_NR_PROTOCOLS; i++)
		kvp_endpoint_close(&daemon->endpoints[i]);
	kvp_endpoint_close(&daemon->metrics_endpoint);
	err = close_tenants(daemon);
	kvp_roster_close(daemon->roster);
	pthread_mutex_destroy(&daemon->change_lock);
	kvp_settings_free(daemon->settings);
	free(daemon);
	return err;
}
