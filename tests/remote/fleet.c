/* fleet.c - the suite for the remote tier, and its machines. */
#include "tests/remote/fleet.h"

struct test_redis servers[NR_SERVERS];
static struct machine machines[6];
static uint32_t nr_machines;

void server_start(const char *flags)
{
	redis_prepare(server);
	redis_start(server, flags);
}

struct machine *machine_create(const char *config)
{
	require(nr_machines < ARRAY_SIZE(machines));
	daemon_prepare(&machines[nr_machines].daemon, config);
	return &machines[nr_machines++];
}

void machine_resume(struct machine *machine)
{
	daemon_start(&machine->daemon, machine->flags);
	machine->client = attach(&machine->daemon, NULL, GENEROUS_NS);
	machine->space = machine->client.space;
}

void machine_boot(struct machine *machine, const char *url, const char *flags)
{
	snprintf(machine->flags, sizeof(machine->flags), "--remote %s %s %s %s",
		 url ? url : ops_format("redis://127.0.0.1:%u", server->port), flags,
		 strstr(flags, "--ram") ? "" : "--ram 64M",
		 strstr(flags, "--remote-timeout") ? "" : "--remote-timeout 120s");
	machine_resume(machine);
}

struct machine *machine_start(const char *url, const char *flags)
{
	struct machine *machine = machine_create(NULL);

	machine_boot(machine, url, flags);
	return machine;
}

/* The daemon goes first, since a client that closes would flush for it. */
void machine_stop(struct machine *machine, int signal)
{
	daemon_stop(&machine->daemon, signal);
	kvp_namespace_close(machine->space);
	kvp_pager_close(machine->client.pager);
}

uint64_t figure(const struct machine *machine, const char *key)
{
	json_t *report;
	char *reply;
	double value;

	require_ok(kvp_client_control(machine->daemon.socket, NULL, GENEROUS_NS,
				      "{\"command\": \"stat\"}", &reply));
	report = json_loads(reply, 0, NULL);
	value = kvp_json_number(json_array_get(json_object_get(report, "tenants"), 0), key);
	json_decref(report);
	free(reply);
	return (uint64_t)value;
}

void await_nodes_up(const struct machine *machine, uint32_t nr_nodes)
{
	while (figure(machine, "remote_nodes_up") != nr_nodes)
		usleep(5000);
}

void publish(const struct machine *machine, uint64_t first_key, uint32_t version)
{
	put_range(machine->space, KVP_BLOCKS_CHAIN, first_key, NR_BLOCKS, version, BLOCK_BYTES);
	require_ok(kvp_pager_flush(machine->client.pager));
}

uint32_t fetch(const struct machine *machine, uint64_t first_key, uint32_t version)
{
	return get_range(machine->space, KVP_BLOCKS_CHAIN, first_key, NR_BLOCKS, version,
			 BLOCK_BYTES);
}

uint32_t peek(const struct machine *machine, uint64_t first_key, uint32_t version)
{
	return get_range(machine->space, KVP_BLOCKS_CHAIN | KVP_BLOCKS_PEEK, first_key, NR_BLOCKS,
			 version, BLOCK_BYTES);
}

uint32_t probe(const struct machine *machine, uint64_t first_key)
{
	struct parcel *parcel =
		parcel_create(machine->space, KVP_BLOCK_PROBE, first_key, NR_BLOCKS, 0);
	uint32_t nr_found = 0;

	parcel->batch.flags = KVP_BLOCKS_CHAIN;
	require_ok(kvp_blocks_run(&parcel->batch));
	for (const struct kvp_block_item *item = parcel->batch.items;
	     item < parcel->batch.items + NR_BLOCKS; item++) {
		require(item->status ? item->status == -ENOENT : item->value_bytes == BLOCK_BYTES);
		nr_found += !item->status;
	}
	parcel_free(parcel);
	return nr_found;
}

uint32_t count_keys(struct test_redis *redis, const char *pattern)
{
	redisReply *keys = redis_ask(redis, "KEYS %s", pattern);
	uint32_t count = keys->elements;

	freeReplyObject(keys);
	return count;
}

static void finish(void)
{
	while (nr_machines) {
		struct machine *machine = &machines[--nr_machines];

		if (machine->daemon.pid)
			machine_stop(machine, SIGTERM);
		daemon_finish(&machine->daemon);
	}
	for (uint32_t i = 0; i < NR_SERVERS; i++)
		if (servers[i].port)
			redis_finish(&servers[i]);
}

static TCase *fleet_case(Suite *suite, const char *name)
{
	TCase *tcase = test_case(suite, name);

	tcase_add_checked_fixture(tcase, NULL, finish);
	return tcase;
}

Suite *kvp_remote_suite(void)
{
	Suite *suite = suite_create("remote");

	add_remote_url_tests(fleet_case(suite, "urls"));
	if (!redis_is_installed()) {
		kvp_skip_tests(6, "the remote tier's cases need redis-server or valkey-server");
		return suite;
	}
	add_remote_sharing_tests(fleet_case(suite, "sharing"));
	add_remote_damage_tests(fleet_case(suite, "damage"));
	add_remote_outage_tests(fleet_case(suite, "outages"));
	add_remote_login_tests(fleet_case(suite, "logins"));
	add_remote_invalidation_tests(fleet_case(suite, "invalidation"));
	add_remote_cluster_tests(fleet_case(suite, "cluster"));
	return suite;
}
