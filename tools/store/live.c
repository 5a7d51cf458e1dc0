/* live.c - ask a running daemon, and show its answer. */
#include "tools/store/live.h"

#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>

#include "base/error.h"
#include "cli/text.h"
#include "cli/text_file.h"
#include "pager/client/client.h"

#define STAT_DEADLINE_NS UINT64_C(10000000000)
/* Shrinking waits for the disk. */
#define SET_DEADLINE_NS UINT64_C(600000000000)

static char *make_request(const struct kvp_live_args *args, uint64_t ram_bytes)
{
	json_t *request =
		json_pack("{s:s, s:o*, s:o*}", "command", ram_bytes ? "set" : "stat", "tenant",
			  args->tenant ? kvp_text_json(args->tenant) : NULL, "ram_bytes",
			  ram_bytes ? json_integer((json_int_t)ram_bytes) : NULL);
	char *text = json_dumps(request, JSON_COMPACT);

	json_decref(request);
	return text;
}

int kvp_live_ask(const struct kvp_live_args *args, uint64_t ram_bytes, json_t **report)
{
	char *request = make_request(args, ram_bytes), *password = NULL, *reply = NULL;
	int err = request ? 0 : kvp_fail(-ENOMEM, "out of memory for the request");

	if (!err && args->password_file && kvp_password_file_read(args->password_file, &password))
		err = -EINVAL;
	if (!err)
		err = kvp_client_control(args->socket ? args->socket : "", password,
					 ram_bytes ? SET_DEADLINE_NS : STAT_DEADLINE_NS, request,
					 &reply);
	*report = err ? NULL : json_loads(reply, 0, NULL);
	if (!err && !*report)
		err = kvp_fail(-EPROTO, "the daemon's answer is not JSON");
	free(reply);
	free(password);
	free(request);
	return err;
}

bool kvp_live_is_absence(int err)
{
	return err != -EINVAL && err != -EACCES && err != -EPERM && err != -ENAMETOOLONG;
}

uint64_t kvp_live_figure(const json_t *tenant, const char *key)
{
	return json_integer_value(json_object_get(tenant, key));
}

static const char *text_of(const json_t *object, const char *key)
{
	const char *text = json_string_value(json_object_get(object, key));

	return text ? text : "?";
}

static void print_tier(const json_t *tenant, const char *tier)
{
	static const char *const names[] = { "used_bytes", "limit_bytes", "blocks", "hits",
					     "evictions" };
	uint64_t values[ARRAY_SIZE(names)];

	for (size_t i = 0; i < ARRAY_SIZE(names); i++) {
		char key[32];

		snprintf(key, sizeof(key), "%s_%s", tier, names[i]);
		values[i] = kvp_live_figure(tenant, key);
	}
	if (values[1])
		printf("  %-12s %s of %s, %" PRIu64 " blocks, %" PRIu64 " hits, %" PRIu64
		       " evictions\n",
		       tier, kvp_size_format(values[0]).text, kvp_size_format(values[1]).text,
		       values[2], values[3], values[4]);
}

static void print_tenant(const json_t *tenant)
{
	fputs("\ntenant ", stdout);
	kvp_text_print(stdout, text_of(tenant, "name"));
	putchar('\n');
	print_tier(tenant, "ram");
	print_tier(tenant, "disk");
	if (kvp_live_figure(tenant, "disk_limit_bytes"))
		printf("  i/o          %s, %s\n", text_of(tenant, "io_engine"),
		       json_is_true(json_object_get(tenant, "direct_io")) ? "direct" : "buffered");
	if (kvp_live_figure(tenant, "remote_nodes"))
		printf("  remote       %" PRIu64 " of %" PRIu64 " nodes up, %" PRIu64 " hits\n",
		       kvp_live_figure(tenant, "remote_nodes_up"),
		       kvp_live_figure(tenant, "remote_nodes"),
		       kvp_live_figure(tenant, "remote_hits"));
	printf("  gets         %" PRIu64 ", %" PRIu64 " missed\n  puts         %" PRIu64
	       ", %" PRIu64 " declined\n  connections  %" PRIu64 " of %" PRIu64 "\n",
	       kvp_live_figure(tenant, "get_blocks"), kvp_live_figure(tenant, "get_failed"),
	       kvp_live_figure(tenant, "put_blocks"), kvp_live_figure(tenant, "put_failed"),
	       kvp_live_figure(tenant, "native_connections") +
		       kvp_live_figure(tenant, "resp_connections"),
	       kvp_live_figure(tenant, "connection_limit"));
}

int kvp_live_show(const char *command, const struct kvp_live_args *args, uint64_t ram_bytes)
{
	json_t *report, *tenant;
	size_t index;
	int err = kvp_live_ask(args, ram_bytes, &report);

	if (err) {
		kvp_complain(command, kvp_error_message());
		return kvp_live_is_absence(err) ? KVP_EXIT_FAILURE : KVP_EXIT_USAGE;
	}
	if (args->json)
		return kvp_print_store_report(command, report);
	printf("kvpagerd %s, up for %.0f s\n", text_of(report, "version"),
	       json_number_value(json_object_get(report, "uptime_seconds")));
	json_array_foreach(json_object_get(report, "tenants"), index, tenant)
		print_tenant(tenant);
	json_decref(report);
	return KVP_EXIT_OK;
}
