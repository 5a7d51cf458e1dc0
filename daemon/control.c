/* control.c - answer an operator's requests. docs/daemon.md lists them. */
#include "daemon/control.h"

#include <errno.h>
#include <jansson.h>

#include "base/error.h"
#include "base/util.h"
#include "daemon/change.h"
#include "daemon/figures.h"

static bool put(json_t *object, const char *key, uint64_t value)
{
	return !json_object_set_new(object, key, json_integer((json_int_t)value));
}

static json_t *tenant_json(struct kvp_daemon *daemon, uint32_t index)
{
	struct kvp_snapshot snapshot;
	json_t *object;
	bool is_whole;

	if (kvp_snapshot_take(daemon, index, &snapshot))
		return NULL;
	object = json_pack("{s:s, s:s, s:b}", "name", snapshot.tenant->name, "io_engine",
			   snapshot.pager.io_engine, "direct_io", (int)snapshot.pager.direct_io);
	is_whole = put(object, "get_batches", snapshot.get_batches) &&
		   put(object, "get_ns", snapshot.get_ns);
	for (const struct kvp_figure *figure = kvp_figures; is_whole && figure->key; figure++)
		is_whole = put(object, figure->key, kvp_snapshot_value(&snapshot, figure));
	if (is_whole)
		return object;
	json_decref(object);
	return NULL;
}

/* Of @only, or of all if that is NULL. */
static int report(struct kvp_daemon *daemon, const char *only, char **reply)
{
	json_t *tenants = json_array(), *whole;
	bool failed = !tenants;

	for (uint32_t i = 0; !failed && i < daemon->nr_tenants; i++)
		if (!only || !strcmp(only, daemon->tenants[i]->name))
			failed = json_array_append_new(tenants, tenant_json(daemon, i));
	if (!failed && !json_array_size(tenants)) {
		json_decref(tenants);
		return kvp_fail(-EINVAL, "there is no tenant \"%.100s\"", only ? only : "");
	}
	whole = json_pack("{s:s, s:I, s:f, s:o}", "version", kvp_version(), "started_unix_ms",
			  (json_int_t)daemon->started_unix_ms, "uptime_seconds",
			  (double)(kvp_now_ns() - daemon->started_ns) / 1e9, "tenants", tenants);
	*reply = failed || !whole ? NULL : json_dumps(whole, JSON_COMPACT);
	json_decref(whole);
	return *reply ? 0 : kvp_fail(-ENOMEM, "the system refused the daemon memory");
}

/* The refusal is the same whether or not @name is a tenant. */
static int stat_tenants(struct kvp_peer *peer, const char *name, char **reply)
{
	if (peer->is_admin)
		return report(kvp_peer_daemon(peer), name, reply);
	if (!peer->tenant || (name && strcmp(name, peer->tenant->name) != 0))
		return kvp_fail(-EACCES, "a tenant sees only itself");
	return report(kvp_peer_daemon(peer), peer->tenant->name, reply);
}

static int set_ram(struct kvp_peer *peer, const char *name, json_int_t ram_bytes, char **reply)
{
	int err;

	if (!peer->is_admin)
		return kvp_fail(-EACCES, "only the daemon's user and root may change budgets");
	if (ram_bytes <= 0)
		return kvp_fail(-EINVAL, "set needs ram_bytes above 0");
	kvp_peer_excuse(peer, true);
	err = kvp_change_ram(kvp_peer_daemon(peer), name, ram_bytes);
	kvp_peer_excuse(peer, false);
	return err ? err : report(kvp_peer_daemon(peer), NULL, reply);
}

int kvp_control(struct kvp_peer *peer, const char *request, char **reply)
{
	const char *command = "", *tenant = NULL;
	json_int_t ram_bytes = 0;
	json_error_t error;
	json_t *root;
	int err;

	if (strlen(request) > KVP_CONTROL_MAX_REQUEST_BYTES)
		return kvp_fail(-E2BIG, "a control request has at most %d bytes",
				KVP_CONTROL_MAX_REQUEST_BYTES);
	root = json_loads(request, JSON_REJECT_DUPLICATES, &error);
	if (!root || json_unpack_ex(root, &error, JSON_STRICT, "{s:s, s?s, s?I}", "command",
				    &command, "tenant", &tenant, "ram_bytes", &ram_bytes))
		err = kvp_fail(-EINVAL, "a bad control request: %s", error.text);
	else if (!strcmp(command, "stat"))
		err = stat_tenants(peer, tenant, reply);
	else if (!strcmp(command, "set"))
		err = set_ram(peer, tenant, ram_bytes, reply);
	else
		err = kvp_fail(-EINVAL, "unknown command \"%.60s\"; choose stat or set", command);
	json_decref(root);
	return err;
}
