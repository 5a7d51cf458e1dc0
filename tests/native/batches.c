/* batches.c - the block interface against a daemon. tests/blocks has more, in PLACE_DAEMON. */
#include <sys/wait.h>

#include "tests/native/fixture.h"

#define WITH_DISK "--ram 32M --disk DISK --disk-size 128M"
#define MAX_ITEMS 300
#define NR_KEYS 200

/* What each key should have. A length of 0 is no value. */
struct ledger {
	uint64_t len_bytes[NR_KEYS];
	uint32_t version[NR_KEYS];
	uint32_t nr_versions;
};

static uint64_t draw_length(uint64_t *random, uint64_t most_bytes)
{
	return 1 + kvp_random_below(random, kvp_max(most_bytes >> kvp_random_below(random, 12), 1));
}

static void check_item(struct ledger *ledger, const struct parcel *parcel, uint32_t i)
{
	const struct kvp_block_item *item = &parcel->batch.items[i];
	uint64_t key = parcel->keys[i], room_bytes = parcel->segments[i].len_bytes;
	uint64_t len_bytes = ledger->len_bytes[key];
	bool is_get = parcel->batch.op == KVP_BLOCK_GET;

	if (parcel->batch.op == KVP_BLOCK_PUT || parcel->batch.op == KVP_BLOCK_DELETE) {
		require(!item->status && !item->value_bytes);
		ledger->len_bytes[key] = parcel->batch.op == KVP_BLOCK_PUT ? room_bytes : 0;
		ledger->version[key] = ledger->nr_versions + i;
		return;
	}
	require_msg(item->value_bytes == len_bytes &&
			    item->status == (!len_bytes			      ? -ENOENT :
					     is_get && len_bytes > room_bytes ? -ERANGE :
										0),
		    "item %u: status %d and %llu bytes, for %llu", i, item->status,
		    (unsigned long long)item->value_bytes, (unsigned long long)len_bytes);
	if (is_get && !item->status)
		require(pattern_is(parcel->segments[i].data, len_bytes, key, ledger->version[key]));
}

static void run_random_batch(struct ledger *ledger, struct kvp_namespace *space, uint64_t *random)
{
	static const enum kvp_block_op ops[] = { KVP_BLOCK_PUT,	  KVP_BLOCK_PUT,   KVP_BLOCK_GET,
						 KVP_BLOCK_GET,	  KVP_BLOCK_GET,   KVP_BLOCK_GET,
						 KVP_BLOCK_PROBE, KVP_BLOCK_DELETE };
	static const uint32_t flags[] = { 0, 0, KVP_BLOCKS_PEEK, KVP_BLOCKS_DIRECT };
	enum kvp_block_op op = ops[kvp_random_below(random, ARRAY_SIZE(ops))];
	uint32_t nr_items = draw_length(random, op == KVP_BLOCK_DELETE ? 20 : 2 * MAX_ITEMS);
	uint64_t most_bytes = kvp_min(3 * MIB, 12 * MIB / nr_items);
	struct parcel *parcel = parcel_create(space, op, 0, nr_items, most_bytes);

	parcel->batch.flags = flags[kvp_random_below(random, ARRAY_SIZE(flags))];
	for (uint32_t i = 0; i < nr_items; i++) {
		struct kvp_segment *segment = &parcel->segments[i];

		parcel->keys[i] = kvp_random_below(random, NR_KEYS);
		if (op == KVP_BLOCK_PUT) {
			segment->len_bytes = draw_length(random, most_bytes);
			pattern_fill(segment->data, segment->len_bytes, parcel->keys[i],
				     ledger->nr_versions + i);
		} else if (kvp_random_below(random, 2)) {
			segment->len_bytes =
				kvp_min(most_bytes, ledger->len_bytes[parcel->keys[i]]);
		}
	}
	require_ok(kvp_blocks_run(&parcel->batch));
	for (uint32_t i = 0; i < nr_items; i++)
		check_item(ledger, parcel, i);
	ledger->nr_versions += nr_items;
	parcel_free(parcel);
}

/* Direct puts and the restarts leave a mix of values in RAM and on disk. None is evicted. */
START_TEST(test_random_batches_give_each_key_its_latest_value)
{
	uint32_t nr_batches = getenv("KVP_TEST_LONG") ? 3000 : IS_SANITIZED ? 60 : 200;
	uint64_t random = test_seed(0);
	struct ledger ledger = { 0 };
	struct test_daemon daemon;
	struct attached client;

	launch(&daemon, NULL, "--ram 48M --disk DISK --disk-size 1G");
	client = attach(&daemon, NULL, GENEROUS_NS);
	for (uint32_t i = 1; i <= nr_batches; i++) {
		run_random_batch(&ledger, client.space, &random);
		if (i % (nr_batches / 2 + 1))
			continue;
		require_ok(kvp_pager_flush(client.pager));
		daemon_stop(&daemon, SIGKILL);
		daemon_start(&daemon, "--ram 48M --disk DISK --disk-size 1G");
	}
	kvp_pager_close(client.pager);
	daemon_finish(&daemon);
}
END_TEST

START_TEST(test_another_client_gets_what_one_put_and_each_counts_its_own)
{
	struct attached writer, reader;
	struct test_daemon daemon;

	launch(&daemon, NULL, "--ram 32M");
	writer = attach(&daemon, NULL, GENEROUS_NS);
	reader = attach(&daemon, NULL, GENEROUS_NS);
	put_range(writer.space, 0, 0, 10, 1, 70000);
	require(put_one(writer.space, KVP_BLOCKS_DIRECT, 9, 2, 100) == -ENOSPC);
	require(get_range(reader.space, 0, 0, 12, 1, 70000) == 9);
	require(attached_stats(&writer).blocks_published == 10);
	require(attached_stats(&writer).blocks_declined == 1);
	require(attached_stats(&writer).daemon_sent_bytes == 700000);
	require(attached_stats(&reader).blocks_hit_store == 9);
	require(attached_stats(&reader).blocks_missed == 3);
	require(attached_stats(&reader).daemon_received_bytes == 630000);
	require(attached_stats(&reader).daemon_connected && !attached_stats(&reader).cache_blocks);
	kvp_pager_close(writer.pager);
	kvp_pager_close(reader.pager);
	daemon_finish(&daemon);
}
END_TEST

START_TEST(test_a_long_chain_is_put_probed_and_got_whole)
{
	uint32_t nr_items = getenv("KVP_TEST_LONG") ? KVP_MAX_BATCH_BLOCKS : 17000;
	struct test_daemon daemon;
	struct attached client;
	struct parcel *parcel;

	launch(&daemon, NULL, "--ram 512M");
	client = attach(&daemon, NULL, GENEROUS_NS);
	parcel = parcel_fill(parcel_create(client.space, KVP_BLOCK_PUT, 0, nr_items, 3), 1);
	parcel->batch.flags = KVP_BLOCKS_CHAIN;
	parcel->batch.nr_items--;
	require_ok(kvp_blocks_run(&parcel->batch));
	require(parcel->batch.nr_leading == nr_items - 1);
	parcel->batch.nr_items++;
	parcel->batch.op = KVP_BLOCK_PROBE;
	require_ok(kvp_blocks_run(&parcel->batch));
	require(parcel->batch.nr_leading == nr_items - 1);
	require(parcel->batch.items[nr_items - 2].value_bytes == 3);
	parcel->batch.op = KVP_BLOCK_GET;
	require_ok(kvp_blocks_run(&parcel_fill(parcel, 0)->batch));
	require(parcel_check(parcel, 1) == nr_items - 1);
	parcel_free(parcel);
	kvp_pager_close(client.pager);
	daemon_finish(&daemon);
}
END_TEST

/* The daemon is stopped, so that they are all waiting when the queue gets to them. */
START_TEST(test_small_batches_of_a_queue_keep_their_order_and_their_own_results)
{
	struct parcel *parcels[90];
	struct kvp_block_queue *queue;
	struct test_daemon daemon;
	struct attached client;

	launch(&daemon, NULL, "--ram 32M");
	client = attach(&daemon, NULL, GENEROUS_NS);
	require_ok(kvp_block_queue_create(client.pager, &queue));
	daemon_freeze(&daemon);
	for (uint32_t i = 0; i < ARRAY_SIZE(parcels); i++) {
		parcels[i] = i < 20 ? parcel_create(client.space, KVP_BLOCK_PUT, 0, 20 - i, 900) :
				      parcel_create(client.space, KVP_BLOCK_GET, i - 20, 1, 900);
		require_ok(kvp_block_queue_submit(queue, &parcel_fill(parcels[i], i)->batch));
	}
	daemon_thaw(&daemon);
	kvp_block_queue_free(queue);
	for (uint32_t i = 0; i < ARRAY_SIZE(parcels); i++) {
		if (i < 20)
			require(parcels[i]->batch.nr_leading == 20 - i);
		else
			require(parcel_check(parcels[i], 39 - i) == (i < 40));
		parcel_free(parcels[i]);
	}
	kvp_pager_close(client.pager);
	daemon_finish(&daemon);
}
END_TEST

START_TEST(test_closing_the_pager_finishes_its_batches_and_flushes_them)
{
	struct kvp_block_queue *queue;
	struct test_daemon daemon;
	struct attached client;
	struct parcel *put;

	launch(&daemon, NULL, WITH_DISK);
	client = attach(&daemon, NULL, GENEROUS_NS);
	put = parcel_fill(parcel_create(client.space, KVP_BLOCK_PUT, 0, 600, 16 * KIB), 1);
	require_ok(kvp_block_queue_create(client.pager, &queue));
	require_ok(kvp_block_queue_submit(queue, &put->batch));
	kvp_namespace_close(client.space);
	kvp_pager_close(client.pager);
	require(put->batch.nr_leading == 600);
	daemon_stop(&daemon, SIGKILL);
	daemon_start(&daemon, WITH_DISK);
	client = attach(&daemon, NULL, GENEROUS_NS);
	put->batch.op = KVP_BLOCK_GET;
	put->batch.space = client.space;
	require_ok(kvp_blocks_run(&parcel_fill(put, 0)->batch));
	require(parcel_check(put, 1) == 600);
	parcel_free(put);
	kvp_pager_close(client.pager);
	daemon_finish(&daemon);
}
END_TEST

static void *invalidate(void *space)
{
	require_ok(kvp_namespace_invalidate(space));
	return NULL;
}

START_TEST(test_an_invalidation_ends_the_puts_that_were_submitted_before_it)
{
	struct kvp_block_queue *queue;
	struct test_daemon daemon;
	struct attached client;
	struct parcel *put;
	pthread_t thread;

	launch(&daemon, NULL, "--ram 32M");
	client = attach(&daemon, NULL, GENEROUS_NS);
	put = parcel_fill(parcel_create(client.space, KVP_BLOCK_PUT, 0, 1000, 8 * KIB), 1);
	require_ok(kvp_block_queue_create(client.pager, &queue));
	daemon_freeze(&daemon);
	require_ok(kvp_block_queue_submit(queue, &put->batch));
	require(!pthread_create(&thread, NULL, invalidate, client.space));
	usleep(10000);
	daemon_thaw(&daemon);
	pthread_join(thread, NULL);
	client_land(queue);
	require(put->batch.nr_leading == 1000 && !get_range(client.space, 0, 0, 1000, 1, 8 * KIB));
	require(!put_one(client.space, 0, 0, 2, 100) && !get_one(client.space, 0, 0, 2, 100));
	parcel_free(put);
	kvp_pager_close(client.pager);
	daemon_finish(&daemon);
}
END_TEST

static uint64_t noticed(struct kvp_namespace *space)
{
	struct kvp_block_batch nothing =
		KVP_INIT(kvp_block_batch, .op = KVP_BLOCK_PROBE, .space = space);

	require_ok(kvp_blocks_run(&nothing));
	return kvp_client_invalidations(space);
}

static void visit_namespaces(const struct attached *client, uint32_t count)
{
	for (uint32_t number = 2; number < 2 + count; number++) {
		struct kvp_namespace *space = attached_space(client, number);

		require(!noticed(space));
		kvp_namespace_close(space);
	}
}

START_TEST(test_a_client_notices_the_invalidations_of_others_and_assumes_what_it_cannot_know)
{
	struct kvp_namespace *untouched;
	struct attached one, other;
	struct test_daemon daemon;

	launch(&daemon, NULL, "--ram 32M");
	one = attach(&daemon, NULL, GENEROUS_NS);
	other = attach(&daemon, NULL, GENEROUS_NS);
	untouched = attached_space(&one, 1);
	require(!noticed(one.space) && !noticed(untouched));
	require_ok(kvp_namespace_invalidate(one.space));
	require(!noticed(one.space));

	/* No session has the namespace in use when it is asked about. */
	require(!noticed(untouched));
	require_ok(kvp_namespace_invalidate(other.space));
	visit_namespaces(&other, 3);
	require(noticed(one.space) == 1 && noticed(one.space) == 1 && !noticed(untouched));
	require_ok(kvp_namespace_invalidate(other.space));
	require_ok(kvp_namespace_invalidate(one.space));
	require(noticed(one.space) == 2 && !noticed(untouched));

	visit_namespaces(&other, 1100);
	require(noticed(one.space) == 3 && !noticed(untouched));
	daemon_stop(&daemon, SIGKILL);
	daemon_start(&daemon, "--ram 32M");
	require(noticed(one.space) == 4 && noticed(untouched) == 1);
	kvp_pager_close(one.pager);
	kvp_pager_close(other.pager);
	daemon_finish(&daemon);
}
END_TEST

#define NR_SHARED_KEYS 6

/* Each version of a key has a length of its own. */
static void *overwrite_and_read(void *space)
{
	uint64_t random = (uint64_t)gettid();
	struct parcel *get = parcel_create(space, KVP_BLOCK_GET, 0, NR_SHARED_KEYS, 700 * KIB);

	for (uint32_t round = 0; round < (IS_SANITIZED ? 15 : 100); round++) {
		uint32_t len_bytes = draw_length(&random, 700 * KIB);

		require(!put_one(space, 0, kvp_random_below(&random, NR_SHARED_KEYS), len_bytes,
				 len_bytes));
		require_ok(kvp_blocks_run(&get->batch));
		for (uint32_t key = 0; key < NR_SHARED_KEYS; key++) {
			const struct kvp_block_item *item = &get->batch.items[key];

			require(!item->status &&
				pattern_is(get->segments[key].data, item->value_bytes, key,
					   item->value_bytes));
		}
	}
	parcel_free(get);
	return NULL;
}

START_TEST(test_values_that_are_overwritten_meanwhile_are_never_torn)
{
	struct test_daemon daemon;
	struct attached client;
	pthread_t threads[4];

	launch(&daemon, NULL, "--ram 128M");
	client = attach(&daemon, NULL, GENEROUS_NS);
	put_range(client.space, 0, 0, NR_SHARED_KEYS, 10, 10);
	for (size_t i = 0; i < ARRAY_SIZE(threads); i++)
		require(!pthread_create(&threads[i], NULL, overwrite_and_read, client.space));
	for (size_t i = 0; i < ARRAY_SIZE(threads); i++)
		pthread_join(threads[i], NULL);
	require(!attached_stats(&client).daemon_failures);
	kvp_pager_close(client.pager);
	daemon_finish(&daemon);
}
END_TEST

START_TEST(test_a_child_process_is_refused_and_leaves_the_connection_alone)
{
	struct test_daemon daemon;
	struct attached client;
	struct parcel *parcel;
	pid_t child;
	int status;

	launch(&daemon, NULL, "--ram 32M");
	client = attach(&daemon, NULL, GENEROUS_NS);
	require(!put_one(client.space, 0, 0, 1, 9000));
	parcel = parcel_create(client.space, KVP_BLOCK_DELETE, 0, 1, 0);
	child = fork();
	if (!child) {
		bool is_refused = kvp_blocks_run(&parcel->batch) == -ECHILD &&
				  kvp_pager_flush(client.pager) == -ECHILD;

		kvp_pager_close(client.pager);
		_exit(!is_refused);
	}
	require(waitpid(child, &status, 0) == child && !status);
	require(!get_one(client.space, 0, 0, 1, 9000) &&
		attached_stats(&client).daemon_connects == 1);
	parcel_free(parcel);
	kvp_pager_close(client.pager);
	daemon_finish(&daemon);
}
END_TEST

void add_native_block_tests(TCase *tcase)
{
	tcase_add_test(tcase, test_random_batches_give_each_key_its_latest_value);
	tcase_add_test(tcase, test_another_client_gets_what_one_put_and_each_counts_its_own);
	tcase_add_test(tcase, test_a_long_chain_is_put_probed_and_got_whole);
	tcase_add_test(tcase, test_small_batches_of_a_queue_keep_their_order_and_their_own_results);
	tcase_add_test(tcase, test_closing_the_pager_finishes_its_batches_and_flushes_them);
	tcase_add_test(tcase, test_an_invalidation_ends_the_puts_that_were_submitted_before_it);
	tcase_add_test(
		tcase,
		test_a_client_notices_the_invalidations_of_others_and_assumes_what_it_cannot_know);
	tcase_add_test(tcase, test_values_that_are_overwritten_meanwhile_are_never_torn);
	tcase_add_test(tcase, test_a_child_process_is_refused_and_leaves_the_connection_alone);
}
