/* scarcity.c - many tiny values, and a store that is short of memory for them. */
#include "blockstore/reuse/forecast.h"
#include "tests/store/cases.h"
#include "tests/store/shelf.h"

#define TINY_BYTES 10

START_TEST(test_tiny_values_share_pages_whatever_their_prospects)
{
	struct shelf *shelf = shelf_start(IN_MEMORY, 16 * MIB);

	for (uint32_t id = 0; id < 600; id++) {
		struct call *call = call_create(KVP_STORE_PUT, (struct value){ id, 1, TINY_BYTES });

		call->req.stamp.class = id % 2 ? KVP_CLASS_SINGLE : KVP_CLASS_SHARED;
		require_ok(call_finish(call_submit(shelf, call)));
	}
	/* A page each would be 2.4 MB. */
	require(shelf_stats(shelf).file_bytes < MIB);
	shelf_destroy(shelf);
}
END_TEST

START_TEST(test_it_says_when_memory_costs_it_values)
{
	struct shelf *shelf = shelf_start(IN_MEMORY, 4 * MIB);

	shelf_put_many(shelf, (struct value){ 0, 1, TINY_BYTES }, 2000);
	shelf_reopen(shelf);
	require(!shelf->log[0]);
	if (_i) {
		kvp_store_limit_memory(shelf->store, KVP_STORE_MIN_MEMORY_BYTES);
	} else {
		shelf->config.memory_bytes = KVP_STORE_MIN_MEMORY_BYTES;
		shelf_reopen(shelf);
	}
	require(shelf_stats(shelf).nr_values < 2000);
	require(shelf_has_logged(shelf, "does not fit 128"));
	shelf_destroy(shelf);
}
END_TEST

START_TEST(test_buffers_make_way_for_the_index)
{
	struct shelf *shelf = shelf_create(IN_MEMORY, 8 * MIB);
	struct value large = { 0, 1, 2 * MIB };

	shelf->config.memory_bytes = MIB;
	require_ok(shelf_open(shelf));
	require_ok(shelf_put(shelf, large));
	for (int i = 0; i < 3; i++) {
		struct call *call = call_create(KVP_STORE_GET, large);

		call->req.flags = KVP_STORE_BOUNCE;
		require_ok(call_finish(call_submit(shelf, call)));
	}
	shelf_validate(shelf);
	require(shelf->store->reader.lane.wanted_bytes >= MIB / 4);
	shelf_put_many(shelf, (struct value){ 1, 1, TINY_BYTES }, 8000);
	require_msg(shelf_stats(shelf).nr_values * sizeof(struct kvp_stored) > MIB * 2 / 3,
		    "only %u values", (uint32_t)shelf_stats(shelf).nr_values);
	shelf_destroy(shelf);
}
END_TEST

/* Each request walks its bucket, so a backlog in a few of them would take quadratic time. */
START_TEST(test_a_backlog_has_buckets_though_the_index_has_all_the_memory)
{
	enum {
		NR_WAITING = 6000
	};
	struct shelf *shelf = shelf_create(IN_MEMORY, 8 * MIB);
	struct call **calls = test_alloc(NR_WAITING, sizeof(struct call *));

	shelf->config.memory_bytes = MIB;
	require_ok(shelf_open(shelf));
	shelf_put_many(shelf, (struct value){ 0, 1, TINY_BYTES }, 8000);
	require(shelf_stats(shelf).evictions);
	disk_stall(shelf->disk, DISK_WRITE);
	for (uint32_t i = 0; i < NR_WAITING; i++)
		calls[i] = call_submit(shelf, call_create(i ? KVP_STORE_DELETE : KVP_STORE_PUT,
							  (struct value){ i, 2, !i }));
	pthread_mutex_lock(&shelf->store->lock);
	require(shelf->store->latest.nr_entries == NR_WAITING);
	require_msg(shelf->store->latest.nr_buckets >= NR_WAITING / 16, "only %u buckets",
		    (uint32_t)shelf->store->latest.nr_buckets);
	pthread_mutex_unlock(&shelf->store->lock);
	disk_stall(shelf->disk, 0);
	for (uint32_t i = 0; i < NR_WAITING; i++)
		require_ok(call_finish(calls[i]));
	free(calls);
	shelf_validate(shelf);
	shelf_destroy(shelf);
}
END_TEST

void store_add_scarcity(TCase *tcase)
{
	tcase_add_test(tcase, test_tiny_values_share_pages_whatever_their_prospects);
	tcase_add_loop_test(tcase, test_it_says_when_memory_costs_it_values, 0, 2);
	tcase_add_test(tcase, test_buffers_make_way_for_the_index);
	tcase_add_test(tcase, test_a_backlog_has_buckets_though_the_index_has_all_the_memory);
}
