/* storage.c - values between RAM and the store, and across restarts. */
#include "tests/blocks/cases.h"
#include "tests/blocks/stall.h"

#define RAM_BYTES (8 * MIB)
#define STORE_BYTES (64 * MIB)
#define VALUE_BYTES (16 * KIB)

START_TEST(test_what_ram_evicts_is_read_from_the_store_and_promoted)
{
	struct client client = client_open(_i, RAM_BYTES, STORE_BYTES);
	uint32_t nr_values = 3 * RAM_BYTES / VALUE_BYTES;
	struct kvp_stats before;

	put_range(client.space, 0, 0, nr_values, 1, VALUE_BYTES);
	require(get_range(client.space, 0, 0, nr_values, 1, VALUE_BYTES) == nr_values);
	require(client_stats(&client).blocks_hit_store > nr_values / 2);
	require(!client_stats(&client).blocks_declined);
	client_empty_ram(&client);
	before = client_stats(&client);
	for (int pass = 0; pass < 3; pass++)
		require(get_range(client.space, pass ? 0 : KVP_BLOCKS_PEEK, 0, 50, 1,
				  VALUE_BYTES) == 50);
	require(client_stats(&client).blocks_hit_store == before.blocks_hit_store + 100);
	require(client_stats(&client).blocks_hit_memory == before.blocks_hit_memory + 50);
	require(client_stats(&client).store_put_bytes == nr_values * VALUE_BYTES);
	require(client_stats(&client).resident_peak_bytes <= RAM_BYTES);
	client_close(&client);
}
END_TEST

START_TEST(test_ended_values_do_not_come_back_after_a_restart)
{
	struct client client = client_open(_i, RAM_BYTES, STORE_BYTES);
	struct kvp_namespace *doomed = client_space(&client, "doomed");
	struct parcel *passing = parcel_create(client.space, KVP_BLOCK_PUT, 3, 1, VALUE_BYTES);

	put_range(client.space, 0, 0, 5, 1, VALUE_BYTES);
	put_range(doomed, 0, 0, 5, 1, VALUE_BYTES);
	require_ok(kvp_pager_flush(client.pager));
	require(!put_one(client.space, 0, 0, 2, 9));
	require(!put_one(client.space, KVP_BLOCKS_DIRECT, 1, 2, VALUE_BYTES));
	delete_one(client.space, 2);
	passing->batch.hint = KVP_REUSE_NEVER;
	require_ok(kvp_blocks_run(&parcel_fill(passing, 2)->batch));
	require(!get_one(client.space, 0, 3, 2, VALUE_BYTES));
	require_ok(kvp_namespace_invalidate(doomed));
	require(!put_one(doomed, 0, 4, 2, VALUE_BYTES));
	require_ok(kvp_pager_flush(client.pager));

	client_restart(&client);
	doomed = client_space(&client, "doomed");
	require(!get_one(client.space, 0, 0, 2, 9) && !get_one(client.space, 0, 1, 2, VALUE_BYTES));
	require(!probe_one(client.space, 2) && !probe_one(client.space, 3));
	require(!get_one(client.space, 0, 4, 1, VALUE_BYTES));
	require(get_range(doomed, 0, 0, 5, 2, VALUE_BYTES) == 1);
	parcel_free(passing);
	client_close(&client);
}
END_TEST

START_TEST(test_a_value_too_large_for_ram_goes_to_the_store_and_evicts_nothing)
{
	struct client client = client_open(_i, RAM_BYTES, STORE_BYTES);

	put_range(client.space, 0, 0, 100, 1, VALUE_BYTES);
	require(!put_one(client.space, 0, 0, 2, RAM_BYTES + 1));
	require(!get_one(client.space, 0, 0, 2, RAM_BYTES + 1));
	require(client_stats(&client).cache_blocks == 99);
	require(client_stats(&client).resident_peak_bytes <= RAM_BYTES);
	client_close(&client);
}
END_TEST

START_TEST(test_a_declined_put_ends_the_older_value_in_both_tiers)
{
	struct client client = client_open(_i, 2 * MIB, 2 * MIB);

	put_range(client.space, 0, 0, 2, 1, VALUE_BYTES);
	require_ok(kvp_pager_flush(client.pager));
	require(put_one(client.space, 0, 0, 2, 3 * MIB) ==
		(has_store(&client) ? -ENOSPC : -ENOMEM));
	require(client_stats(&client).blocks_declined == 1);
	require(!probe_one(client.space, 0) && !get_one(client.space, 0, 1, 1, VALUE_BYTES));
	client_restart(&client);
	require(!probe_one(client.space, 0));
	client_close(&client);
}
END_TEST

START_TEST(test_a_chain_writes_again_what_the_store_has_lost)
{
	struct client client = client_open(_i, RAM_BYTES, 2 * MIB);
	struct parcel *parcel = parcel_create(client.space, KVP_BLOCK_PUT, 0, 10, VALUE_BYTES);

	parcel->batch.flags = KVP_BLOCKS_CHAIN;
	parcel->batch.hint = KVP_REUSE_NEVER;
	require_ok(kvp_blocks_run(&parcel_fill(parcel, 1)->batch));
	require_ok(kvp_pager_flush(client.pager));
	require(client_stats(&client).cache_blocks == 10 && !client_stats(&client).store_blocks);
	for (int pass = 0; pass < 2; pass++)
		put_range(client.space, KVP_BLOCKS_CHAIN, 0, 10, 2, VALUE_BYTES);
	require_ok(kvp_pager_flush(client.pager));
	require(client_stats(&client).store_put_bytes == 10 * VALUE_BYTES);
	client_restart(&client);
	require(get_range(client.space, 0, 0, 10, 1, VALUE_BYTES) == 10);
	parcel_free(parcel);
	client_close(&client);
}
END_TEST

START_TEST(test_puts_and_hits_in_ram_do_not_wait_for_the_disk)
{
	struct client client = client_open(_i, RAM_BYTES, STORE_BYTES);
	struct stall *stall = stall_begin(client.pager);

	put_range(client.space, 0, 0, 100, 1, VALUE_BYTES);
	require(get_range(client.space, 0, 0, 200, 1, VALUE_BYTES) == 100);
	delete_one(client.space, 0);
	require(!probe_one(client.space, 0) && probe_one(client.space, 1));
	stall_end(stall);
	client_close(&client);
}
END_TEST

/* The engine computes into the same buffer at once, and the value is replaced while it waits. */
START_TEST(test_a_write_behind_keeps_the_bytes_that_were_put)
{
	struct client client = client_open(_i, RAM_BYTES, STORE_BYTES);
	struct parcel *parcel = parcel_create(client.space, KVP_BLOCK_PUT, 0, 50, VALUE_BYTES);
	struct stall *stall = stall_begin(client.pager);

	for (uint32_t version = 1; version <= 3; version++)
		require_ok(kvp_blocks_run(&parcel_fill(parcel, version)->batch));
	parcel_fill(parcel, 4);
	stall_end(stall);
	client_restart(&client);
	require(get_range(client.space, 0, 0, 50, 3, VALUE_BYTES) == 50);
	require(!client_stats(&client).store_checksum_errors);
	parcel_free(parcel);
	client_close(&client);
}
END_TEST

START_TEST(test_puts_wait_when_ram_is_full_of_unwritten_values)
{
	struct client client = client_open(_i, RAM_BYTES, STORE_BYTES);
	uint32_t nr_values = 2 * RAM_BYTES / VALUE_BYTES;
	struct parcel *parcel =
		parcel_create(client.space, KVP_BLOCK_PUT, 0, nr_values, VALUE_BYTES);
	struct stall *stall = stall_begin(client.pager);
	struct kvp_block_queue *queue;
	struct kvp_block_batch *batch;

	require_ok(kvp_block_queue_create(client.pager, &queue));
	require_ok(kvp_block_queue_submit(queue, &parcel_fill(parcel, 1)->batch));
	while (client_stats(&client).blocks_published < nr_values / 4)
		require(!kvp_block_queue_reap(queue, &batch, 1, 1));
	require(!kvp_block_queue_reap(queue, &batch, 1, 20));
	require(!get_one(client.space, 0, 0, 1, VALUE_BYTES));
	stall_end(stall);
	client_land(queue);
	require(parcel->batch.nr_leading == nr_values);
	require(get_range(client.space, 0, 0, nr_values, 1, VALUE_BYTES) == nr_values);
	require(client_stats(&client).resident_peak_bytes <= RAM_BYTES);
	parcel_free(parcel);
	client_close(&client);
}
END_TEST

enum ending {
	BY_PUT,
	BY_DIRECT_PUT,
	BY_DELETE,
	BY_PUT_AND_DELETE,
	BY_INVALIDATION,
	NR_ENDINGS,
};

static void *invalidate(void *space)
{
	require_ok(kvp_namespace_invalidate(space));
	return NULL;
}

/* Ends the value while the disk has yet to read it. Some ways return only once the disk works. */
static void end_during(struct stall *stall, struct client *client, enum ending ending)
{
	struct parcel *direct = parcel_create(client->space, KVP_BLOCK_PUT, 0, 1, VALUE_BYTES);
	struct kvp_block_queue *queue = NULL;
	pthread_t thread = 0;

	direct->batch.flags = KVP_BLOCKS_DIRECT;
	if (ending == BY_PUT || ending == BY_PUT_AND_DELETE)
		require(!put_one(client->space, 0, 0, 2, VALUE_BYTES));
	if (ending == BY_DELETE || ending == BY_PUT_AND_DELETE)
		delete_one(client->space, 0);
	if (ending == BY_DIRECT_PUT)
		queue = client_launch(client, &parcel_fill(direct, 2)->batch);
	if (ending == BY_INVALIDATION)
		require(!pthread_create(&thread, NULL, invalidate, client->space));
	while (ending == BY_INVALIDATION && probe_one(client->space, 0))
		sched_yield();
	stall_end(stall);
	if (queue)
		client_land(queue);
	if (ending == BY_INVALIDATION)
		pthread_join(thread, NULL);
	parcel_free(direct);
}

START_TEST(test_a_read_does_not_bring_back_a_value_that_ended_meanwhile)
{
	struct client client = client_open(_i, RAM_BYTES, STORE_BYTES);
	struct parcel *read = parcel_create(client.space, KVP_BLOCK_GET, 0, 1, VALUE_BYTES);

	for (enum ending ending = 0; ending < NR_ENDINGS; ending++) {
		struct kvp_block_queue *queue;
		struct stall *stall;

		require(!put_one(client.space, 0, 0, 1, VALUE_BYTES));
		client_empty_ram(&client);
		stall = stall_begin(client.pager);
		queue = client_launch(&client, &read->batch);
		end_during(stall, &client, ending);
		client_land(queue);
		parcel_check(read, 1);
		require(get_one(client.space, 0, 0, 2, VALUE_BYTES) ==
			(ending <= BY_DIRECT_PUT ? 0 : -ENOENT));
	}
	parcel_free(read);
	client_close(&client);
}
END_TEST

START_TEST(test_values_follow_the_store_as_it_is_closed_and_opened)
{
	struct client client = client_open(_i, RAM_BYTES, STORE_BYTES);

	put_range(client.space, 0, 0, 10, 1, VALUE_BYTES);
	require_ok(kvp_pager_close_store(client.pager));
	require(!get_range(client.space, 0, 0, 10, 1, VALUE_BYTES));
	put_range(client.space, 0, 10, 10, 1, VALUE_BYTES);
	require(get_range(client.space, 0, 0, 20, 1, VALUE_BYTES) == 10);
	require_ok(kvp_pager_open_store(client.pager));
	require(get_range(client.space, 0, 0, 10, 1, VALUE_BYTES) == 10);
	client_close(&client);
}
END_TEST

void add_block_storage_tests(TCase *tcase)
{
	add_heavy(tcase, test_what_ram_evicts_is_read_from_the_store_and_promoted, PLACE_RAM_ONLY);
	add_with_store(tcase, test_ended_values_do_not_come_back_after_a_restart);
	add_heavy(tcase, test_a_value_too_large_for_ram_goes_to_the_store_and_evicts_nothing,
		  PLACE_RAM_ONLY);
	add_everywhere(tcase, test_a_declined_put_ends_the_older_value_in_both_tiers);
	add_with_store(tcase, test_a_chain_writes_again_what_the_store_has_lost);
	add_with_store(tcase, test_puts_and_hits_in_ram_do_not_wait_for_the_disk);
	add_with_store(tcase, test_a_write_behind_keeps_the_bytes_that_were_put);
	add_heavy(tcase, test_puts_wait_when_ram_is_full_of_unwritten_values, PLACE_RAM_ONLY);
	add_with_store(tcase, test_a_read_does_not_bring_back_a_value_that_ended_meanwhile);
	add_with_store(tcase, test_values_follow_the_store_as_it_is_closed_and_opened);
}
