/* cluster.c - three nodes, whose slots move and which fail. A cluster takes seconds to form. */
#include "tests/remote/fleet.h"

static uint32_t nr_on(uint32_t node)
{
	return count_keys(&servers[node], BLOCK_KEYS);
}

static void set_slot(uint32_t at, long long slot, const char *state, uint32_t node)
{
	redisReply *id = redis_ask(&servers[node], "CLUSTER MYID");

	redis_do(&servers[at], "CLUSTER SETSLOT %lld %s %s", slot, state, id->str);
	freeReplyObject(id);
}

static void migrate(const char *key)
{
	redis_do(server, "MIGRATE 127.0.0.1 %u %s 0 60000", servers[1].port, key);
}

static void forget_errors(void)
{
	for (uint32_t node = 0; node < NR_SERVERS; node++)
		redis_do(&servers[node], "CONFIG RESETSTAT");
}

static bool any_gave(const char *code)
{
	for (uint32_t node = 0; node < NR_SERVERS; node++)
		if (redis_says(&servers[node], "INFO errorstats", ops_format("errorstat_%s", code)))
			return true;
	return false;
}

/* Only lookups use STRLEN. The daemon's own rounds are redirected too, at any moment. */
static uint64_t nr_lookups_redirected(uint32_t node)
{
	redisReply *reply = redis_ask(&servers[node], "INFO commandstats");
	const char *line = strstr(reply->str, "cmdstat_strlen:");
	const char *field = line ? strstr(line, "rejected_calls=") : NULL;
	uint64_t count;

	require(field);
	count = strtoull(strchr(field, '=') + 1, NULL, 10);
	freeReplyObject(reply);
	return count;
}

/* Of the first node's slots, that of one block goes to the second, a key at a time. */
static void move_a_slot(struct machine *writer, struct machine *reader)
{
	redisReply *blocks = redis_ask(server, "KEYS " BLOCK_KEYS), *rest;
	const char *key = blocks->element[0]->str;
	long long slot = redis_do(server, "CLUSTER KEYSLOT %s", key);
	uint32_t nr_on_second = nr_on(1);

	set_slot(1, slot, "IMPORTING", 0);
	set_slot(0, slot, "MIGRATING", 1);
	redis_do(server, "DEL %s", key);
	ck_assert_uint_eq(peek(reader, 0, 1), NR_BLOCKS - 1);
	publish(writer, 0, 1);
	ck_assert_uint_eq(nr_on(1), nr_on_second + 1);
	forget_errors();
	ck_assert_uint_eq(peek(reader, 0, 1), NR_BLOCKS);
	ck_assert(any_gave("ASK"));

	rest = redis_ask(server, "CLUSTER GETKEYSINSLOT %lld 100", slot);
	for (size_t i = 0; i < rest->elements; i++) {
		migrate(rest->element[i]->str);
		ck_assert_uint_eq(peek(reader, 0, 1), NR_BLOCKS);
	}
	set_slot(1, slot, "NODE", 1);
	set_slot(0, slot, "NODE", 1);
	set_slot(2, slot, "NODE", 1);
	ck_assert_uint_eq(peek(reader, 0, 1), NR_BLOCKS);
	freeReplyObject(rest);
	freeReplyObject(blocks);
}

/* A user that may not read the map learns each slot from MOVED, and does so once. */
static void read_without_a_map(void)
{
	struct machine *reader;

	for (uint32_t node = 0; node < NR_SERVERS; node++)
		redis_do(&servers[node], "ACL SETUSER blind on >pw ~* +@all -cluster");
	forget_errors();
	reader = machine_start(ops_format("redis://blind:pw@127.0.0.1:%u", server->port), "");
	ck_assert_uint_eq(peek(reader, 0, 1), NR_BLOCKS);
	ck_assert(any_gave("MOVED"));
	/* New slots make it ask for the map. The second refusal shows the first dealt with. */
	for (uint64_t round = 0, first_key = 1000; round < 2; round++) {
		forget_errors();
		for (; !any_gave("NOPERM"); first_key++)
			require(!probe(reader, first_key) && !usleep(2000));
	}
	ck_assert_uint_eq(figure(reader, "remote_nodes_up"), NR_SERVERS);
	forget_errors();
	ck_assert_uint_eq(peek(reader, 0, 1), NR_BLOCKS);
	for (uint32_t node = 0; node < NR_SERVERS; node++)
		ck_assert_uint_eq(nr_lookups_redirected(node), 0);
}

START_TEST(test_blocks_spread_over_a_cluster_and_follow_their_slots)
{
	struct machine *writer, *reader;

	redis_form_cluster(servers, NR_SERVERS);
	writer = machine_start(NULL, "");
	reader = machine_start(ops_format("unix://%s", servers[2].socket), "");
	ck_assert_uint_eq(figure(writer, "remote_nodes_up"), NR_SERVERS);
	publish(writer, 0, 1);
	ck_assert(nr_on(0) && nr_on(1) && nr_on(2));
	ck_assert_uint_eq(peek(reader, 0, 1), NR_BLOCKS);
	ck_assert(!any_gave(""));
	move_a_slot(writer, reader);
	ck_assert_uint_eq(figure(writer, "remote_errors") + figure(reader, "remote_errors"), 0);
	read_without_a_map();
}
END_TEST

START_TEST(test_a_lost_node_takes_only_its_own_blocks)
{
	struct machine *writer, *reader, *hasty;
	uint32_t nr_lost;

	redis_form_cluster(servers, NR_SERVERS);
	writer = machine_start(NULL, "");
	reader = machine_start(NULL, "");
	hasty = machine_start(NULL, BRIEF_TIMEOUT);
	publish(writer, 0, 1);
	nr_lost = nr_on(0);
	ck_assert_uint_gt(nr_lost, 0);
	redis_do(server, "SAVE");

	/* It is the only one that their URL names. */
	redis_freeze(server);
	await_condition(peek(hasty, 0, 1) == NR_BLOCKS - nr_lost);
	redis_kill(server);
	ck_assert_uint_eq(peek(reader, 0, 1), NR_BLOCKS - nr_lost);
	ck_assert_uint_eq(figure(reader, "remote_nodes_up"), 2);
	ck_assert_uint_eq(figure(reader, "remote_nodes"), NR_SERVERS);
	publish(writer, 100, 1);
	ck_assert_uint_gt(figure(writer, "remote_declined_blocks"), 0);
	ck_assert_uint_eq(peek(reader, 100, 1) + figure(writer, "remote_declined_blocks"),
			  NR_BLOCKS);
	ck_assert_uint_eq(peek(machine_start(ops_format("127.0.0.1:%u,127.0.0.1:%u", server->port,
							servers[1].port),
					     ""),
			       0, 1),
			  NR_BLOCKS - nr_lost);

	/* It comes back with blocks from before an invalidation whose daemon is gone. */
	require_error(kvp_namespace_invalidate(writer->space), -EHOSTUNREACH, "could not be told");
	machine_stop(writer, SIGKILL);
	redis_start_node(server);
	redis_await_cluster(servers, NR_SERVERS);
	ck_assert_uint_eq(nr_on(0), nr_lost);
	await_nodes_up(reader, NR_SERVERS);
	ck_assert_uint_eq(peek(reader, 0, 1), 0);
	publish(reader, 0, 2);
	ck_assert_uint_eq(peek(machine_start(NULL, ""), 0, 2), NR_BLOCKS);
}
END_TEST

START_TEST(test_a_promoted_replica_serves_its_primarys_blocks)
{
	struct test_redis *replica = &servers[2];
	struct machine *reader;
	redisReply *id;

	redis_form_cluster(servers, 2);
	redis_do(server, "CONFIG SET repl-diskless-sync-delay 0");
	publish(machine_start(NULL, ""), 0, 1);
	reader = machine_start(NULL, "");
	redis_prepare(replica);
	redis_start_node(replica);
	for (uint32_t node = 0; node < 2; node++)
		redis_do(replica, "CLUSTER MEET 127.0.0.1 %u %u", servers[node].port,
			 servers[node].bus_port);
	await_condition(redis_says(replica, "CLUSTER INFO", "cluster_slots_ok:16384"));
	id = redis_ask(server, "CLUSTER MYID");
	redis_do(replica, "CLUSTER REPLICATE %s", id->str);
	freeReplyObject(id);
	await_condition(redis_says(replica, "INFO replication", "master_link_status:up"));
	redis_kill(server);
	ck_assert_uint_eq(peek(reader, 0, 1), nr_on(1));
	redis_do(replica, "CLUSTER FAILOVER TAKEOVER");
	await_condition(peek(reader, 0, 1) == NR_BLOCKS);
}
END_TEST

void add_remote_cluster_tests(TCase *tcase)
{
	tcase_add_test(tcase, test_blocks_spread_over_a_cluster_and_follow_their_slots);
	tcase_add_test(tcase, test_a_lost_node_takes_only_its_own_blocks);
	tcase_add_test(tcase, test_a_promoted_replica_serves_its_primarys_blocks);
}
