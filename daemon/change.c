/* change.c - apply new budgets and passwords. */
#include "daemon/change.h"

#include <errno.h>
#include <stdlib.h>

#include "base/error.h"
#include "base/util.h"
#include "daemon/http.h"
#include "daemon/log.h"
#include "daemon/shares.h"

static int resize(struct kvp_tenant *tenant, uint64_t ram_bytes)
{
	uint64_t former_bytes = tenant->ram_bytes;
	int err = kvp_tenant_set_ram(tenant, ram_bytes);

	if (!err) {
		kvp_log("tenant \"%s\": RAM goes from %s to %s", tenant->name,
			kvp_size_format(former_bytes).text, kvp_size_format(ram_bytes).text);
		return 0;
	}
	return kvp_fail(err, "tenant \"%s\" cannot go to %s: %s", tenant->name,
			kvp_size_format(ram_bytes).text, kvp_error_message());
}

/* Those that shrink go first, so that the sum never passes the total. */
static int resize_all(struct kvp_daemon *daemon, const uint64_t *shares)
{
	int err = 0;

	for (uint32_t i = 0; !err && i < daemon->nr_tenants; i++)
		if (shares[i] < daemon->tenants[i]->ram_bytes)
			err = resize(daemon->tenants[i], shares[i]);
	for (uint32_t i = 0; !err && i < daemon->nr_tenants; i++)
		if (shares[i] > daemon->tenants[i]->ram_bytes)
			err = resize(daemon->tenants[i], shares[i]);
	return err;
}

/* @wanted has the daemon's tenants, in their order. */
static int apply_ram(struct kvp_daemon *daemon, const struct kvp_settings *wanted)
{
	uint64_t shares[KVP_MAX_TENANTS] = { 0 }, former[KVP_MAX_TENANTS] = { 0 };
	struct kvp_first_error failure = { 0 };
	int err = kvp_shares_plan(wanted, KVP_RESOURCE_RAM, shares);

	if (err)
		return err;
	for (uint32_t i = 0; i < daemon->nr_tenants; i++)
		former[i] = daemon->tenants[i]->ram_bytes;
	kvp_first_error_note(&failure, resize_all(daemon, shares));
	if (failure.err && resize_all(daemon, former))
		kvp_log("warning: %s", kvp_error_message());
	return kvp_first_error_raise(&failure);
}

static int change_ram_locked(struct kvp_daemon *daemon, const char *name, uint64_t ram_bytes)
{
	struct kvp_settings *settings = daemon->settings;
	struct kvp_tenant_settings *tenant = name ? kvp_settings_tenant(settings, name) : NULL;
	uint64_t *setting = tenant ? &tenant->ram_bytes : &settings->ram_bytes, former = *setting;
	int err;

	if (name && !tenant)
		return kvp_fail(-EINVAL, "there is no tenant \"%.100s\"", name);
	*setting = ram_bytes;
	err = apply_ram(daemon, settings);
	if (err)
		*setting = former;
	return err;
}

int kvp_change_ram(struct kvp_daemon *daemon, const char *tenant, uint64_t ram_bytes)
{
	int err;

	pthread_mutex_lock(&daemon->change_lock);
	err = change_ram_locked(daemon, tenant, ram_bytes);
	pthread_mutex_unlock(&daemon->change_lock);
	return err;
}

static bool differs(const struct kvp_option *a, const struct kvp_option *b)
{
	if (a->string && *a->string && *b->string)
		return strcmp(*a->string, *b->string) != 0;
	return (a->string && *a->string != *b->string) || (a->size && *a->size != *b->size) ||
	       (a->count && *a->count != *b->count) || (a->seconds && *a->seconds != *b->seconds);
}

static void report_restarts(struct kvp_settings *old, struct kvp_settings *new)
{
	struct kvp_option before[KVP_MAX_SETTINGS], after[KVP_MAX_SETTINGS];
	size_t count = kvp_settings_options(old, before);

	kvp_settings_options(new, after);
	for (size_t i = 0; i < count; i++)
		if (differs(&before[i], &after[i]) && before[i].size != &old->ram_bytes &&
		    !strstr(before[i].name, "password"))
			kvp_log("the change of %s needs a restart", before[i].name);
	for (uint32_t i = 0; i < new->nr_tenants; i++) {
		const struct kvp_tenant_settings *is = &new->tenants[i];
		const struct kvp_tenant_settings *was = kvp_settings_tenant(old, is->name);

		if (!was)
			kvp_log("the new tenant \"%s\" needs a restart", is->name);
		else if (was->disk_bytes != is->disk_bytes ||
			 was->max_connections != is->max_connections)
			kvp_log("tenant \"%s\": a change of disk-size or max-connections needs a "
				"restart",
				is->name);
	}
}

/* One that has left keeps its budget until the restart, but admits nobody. */
static void merge_tenant(struct kvp_tenant_settings *tenant, struct kvp_settings *new)
{
	const struct kvp_tenant_settings *is = kvp_settings_tenant(new, tenant->name);

	tenant->access = is ? is->access : (struct kvp_access){ 0 };
	if (is)
		tenant->ram_bytes = is->ram_bytes;
}

static void report_departures(const struct kvp_settings *old, struct kvp_settings *new)
{
	for (uint32_t i = 0; i < old->nr_tenants; i++)
		if (!kvp_settings_tenant(new, old->tenants[i].name))
			kvp_log("tenant \"%s\" admits nobody now; ending its connections needs a "
				"restart",
				old->tenants[i].name);
}

/* The sockets stay as they are, so it is those that the new passwords must be fit for. */
static int reload_locked(struct kvp_daemon *daemon, struct kvp_settings *new)
{
	struct kvp_settings *merged = malloc(sizeof(*merged));
	int err;

	if (!merged)
		return kvp_fail(-ENOMEM, "the system refused memory for the settings");
	*merged = *daemon->settings;
	merged->ram_bytes = new->ram_bytes;
	merged->metrics_secret = new->metrics_secret;
	for (uint32_t i = 0; i < merged->nr_tenants; i++)
		merge_tenant(&merged->tenants[i], new);
	err = kvp_settings_check_exposure(merged);
	if (!err)
		err = apply_ram(daemon, merged);
	if (!err) {
		*daemon->settings = *merged;
		kvp_roster_set_access(daemon->roster, merged->tenants);
		if (daemon->http)
			kvp_http_set_password(daemon->http, &merged->metrics_secret);
		report_restarts(merged, new);
		report_departures(merged, new);
	}
	free(merged);
	return err;
}

static int reload(struct kvp_daemon *daemon, int argc, char **argv)
{
	struct kvp_settings *new;
	int err = kvp_settings_reload(argc, argv, &new);

	if (!new)
		return err;
	pthread_mutex_lock(&daemon->change_lock);
	err = reload_locked(daemon, new);
	pthread_mutex_unlock(&daemon->change_lock);
	kvp_settings_free(new);
	return err;
}

void kvp_change_reload(struct kvp_daemon *daemon, int argc, char **argv)
{
	int err = reload(daemon, argc, argv);

	if (err) {
		daemon->nr_failed_reloads++;
		kvp_log("%s; the old settings stay", kvp_error_message());
	} else {
		daemon->nr_reloads++;
		kvp_log("reloaded the settings");
	}
}
