/* space.c - the store keeps within its size and its memory, and keeps the right values. */
#include "blockstore/reuse/forecast.h"
#include "tests/store/cases.h"
#include "tests/store/shelf.h"

START_TEST(test_most_of_the_size_is_capacity)
{
	static const uint64_t sizes[] = { 64 * MIB, 100 * MIB, GIB, 48 * GIB, 4096 * GIB };
	struct shelf *shelf = shelf_create(ON_URING, sizes[_i]);
	struct kvp_store_stats stats;

	shelf->config.memory_bytes = 64 * MIB;
	require_ok(shelf_open(shelf));
	stats = shelf_stats(shelf);
	require(stats.capacity_bytes >= stats.size_bytes / 100 * 85);
	/* A share that is never used costs next to nothing. */
	require(stats.file_bytes == KVP_DISK_HEAD_BYTES);
	shelf_destroy(shelf);
}
END_TEST

/* Beside a list of its own, under reuse that scatters survivors over all regions. */
START_TEST(test_it_holds_exactly_what_an_ideal_cache_of_its_capacity_would)
{
	static const uint32_t lengths[] = { 4096, 32768 };
	struct shelf *shelf = shelf_start(IN_MEMORY, 4 * MIB);
	uint32_t nr_held = shelf_stats(shelf).capacity_bytes / lengths[_i], nr_keys = 2 * nr_held;
	uint32_t *used = test_alloc(nr_keys, sizeof(*used)), count = 0, nr_hits = 0;
	uint64_t random = test_seed(_i);

	for (uint32_t time = 1; time <= 5 * nr_held; time++) {
		uint32_t id = kvp_random_below(&random, nr_keys), oldest = id;
		struct kvp_key key = key_of(id);
		struct kvp_stamp stamp = { .time = time };

		require(!kvp_store_probe(shelf->store, &key, &stamp) == !used[id]);
		nr_hits += used[id] != 0;
		shelf->clock = time - 1;
		if (!used[id])
			require_ok(shelf_put(shelf, (struct value){ id, 1, lengths[_i] }));
		count += !used[id];
		used[id] = time;
		for (uint32_t i = 0; count > nr_held && i < nr_keys; i++)
			oldest = used[i] && used[i] < used[oldest] ? i : oldest;
		if (count > nr_held) {
			used[oldest] = 0;
			count--;
		}
	}
	require(nr_hits && shelf_stats(shelf).read_bytes > MIB);
	shelf_reopen(shelf);
	require(shelf_count(shelf, (struct value){ 0, 1, lengths[_i] }, nr_keys) == nr_held);
	free(used);
	shelf_destroy(shelf);
}
END_TEST

START_TEST(test_usage_is_bounded_and_remembered_across_restarts)
{
	struct shelf *shelf = shelf_start(_i, 2 * MIB);
	struct kvp_store_stats before, after;

	for (uint32_t round = 0; round < 3; round++) {
		shelf_put_many(shelf, (struct value){ round * 100, 1, 20000 }, 100);
		before = shelf_stats(shelf);
		shelf_reopen(shelf);
		after = shelf_stats(shelf);
		require(before.evictions && after.file_bytes <= 2 * MIB);
		require(after.value_bytes == before.value_bytes &&
			after.nr_values == before.nr_values);
		require(after.value_bytes <= after.capacity_bytes);
		require(shelf_count(shelf, (struct value){ 0, 1, 20000 }, 300) == after.nr_values);
	}
	shelf_destroy(shelf);
}
END_TEST

START_TEST(test_tiny_values_share_pages_even_when_put_one_by_one)
{
	struct shelf *shelf = shelf_start(_i, 16 * MIB);

	for (uint32_t id = 0; id < 600; id++)
		require_ok(shelf_put(shelf, (struct value){ id, 1, 50 }));
	shelf_put_many(shelf, (struct value){ 600, 1, 50 }, 2400);
	shelf_reopen(shelf);
	require(shelf_count(shelf, (struct value){ 0, 1, 50 }, 3000) == 3000);
	/* With their records they are 440 KB. A page each would be 12 MB. */
	require(shelf_stats(shelf).file_bytes < 3 * MIB / 2);
	shelf_destroy(shelf);
}
END_TEST

START_TEST(test_frequent_flushes_and_restarts_waste_little)
{
	struct shelf *shelf = shelf_start(IN_MEMORY, 16 * MIB);

	for (uint32_t id = 0; id < 600; id++) {
		require_ok(shelf_put(shelf, (struct value){ id, 1, 4096 }));
		require_ok(shelf_do(shelf, KVP_STORE_FLUSH, 0));
		if (id % 25 == 0)
			shelf_reopen(shelf);
	}
	require(shelf_stats(shelf).file_bytes < 600 * 4096 * 5 / 4);
	shelf_destroy(shelf);
}
END_TEST

START_TEST(test_a_full_store_takes_a_value_of_its_whole_capacity)
{
	struct shelf *shelf = shelf_start(IN_MEMORY, (_i ? 8 : 1) * MIB);
	uint32_t capacity_bytes = shelf_stats(shelf).capacity_bytes;

	shelf_put_many(shelf, (struct value){ 1, 1, 3000 }, capacity_bytes / 2000);
	for (uint32_t version = 1; version < 4; version++)
		require_ok(shelf_put(shelf, (struct value){ 0, version, capacity_bytes }));
	shelf_reopen(shelf);
	require_ok(shelf_get(shelf, (struct value){ 0, 3, capacity_bytes }));
	require(shelf_put(shelf, (struct value){ 1, 1, capacity_bytes + 1 }) == -EFBIG);
	shelf_destroy(shelf);
}
END_TEST

START_TEST(test_awkward_lengths_still_find_room)
{
	static const uint32_t lengths[] = { 1, 2049, 14500, 16383, 16385 };
	struct shelf *shelf = shelf_start(IN_MEMORY, MIB);
	uint32_t count = 3 * MIB / 2 / (lengths[_i] + 100);
	struct kvp_store_stats stats;

	shelf_put_many(shelf, (struct value){ 0, 1, lengths[_i] }, count);
	shelf_reopen(shelf);
	stats = shelf_stats(shelf);
	require(shelf_count(shelf, (struct value){ 0, 1, lengths[_i] }, count) == stats.nr_values);
	require(stats.nr_values * kvp_store_cost(shelf->store, lengths[_i]) >
		stats.capacity_bytes * 2 / 3);
	shelf_destroy(shelf);
}
END_TEST

START_TEST(test_an_invalidated_namespace_gives_its_room_up_first)
{
	struct shelf *shelf = shelf_start(IN_MEMORY, 4 * MIB);
	uint32_t count = shelf_stats(shelf).capacity_bytes / 4096 / NR_SPACES * NR_SPACES;
	struct call *call = call_create(KVP_STORE_INVALIDATE, (struct value){ .id = 3 });

	shelf_put_many(shelf, (struct value){ 0, 1, 4096 }, count);
	call_submit(shelf, call);
	shelf_put_many(shelf, (struct value){ count, 1, 4096 }, count / NR_SPACES);
	require_ok(call_finish(call));
	require(!shelf_stats(shelf).evictions && shelf_stats(shelf).nr_values == count);
	shelf_destroy(shelf);
}
END_TEST

enum loss {
	BY_EVICTION,
	BY_SHRINKING,
	BY_LITTLE_MEMORY,
	NR_LOSSES
};

/* The store forgets key 0 while its bytes are still on the disk, and only then is it deleted. */
START_TEST(test_a_value_that_was_forgotten_and_then_deleted_stays_away)
{
	struct shelf *shelf = shelf_start(IN_MEMORY, 2 * MIB);
	struct value value = { 0, 1, 100 };
	uint32_t id = 4000;

	shelf_put_many(shelf, value, id);
	require_ok(shelf_close(shelf));
	shelf->config.size_bytes = _i == BY_SHRINKING ? MIB : 2 * MIB;
	shelf->config.memory_bytes = _i == BY_LITTLE_MEMORY ? 0 : 16 * MIB;
	require_ok(shelf_open(shelf));
	while (_i == BY_EVICTION && shelf_probe(shelf, 0))
		require_ok(shelf_put(shelf, (struct value){ id++, 1, 4096 }));
	require(!shelf_probe(shelf, 0));
	require_ok(shelf_do(shelf, KVP_STORE_DELETE, 0));
	require_ok(shelf_do(shelf, KVP_STORE_FLUSH, 0));
	shelf->config.size_bytes = 4 * MIB;
	shelf->config.memory_bytes = 16 * MIB;
	shelf_crash(shelf);
	require(!shelf_probe(shelf, 0) && shelf_count(shelf, value, 4000));
	shelf_destroy(shelf);
}
END_TEST

START_TEST(test_a_replaced_value_stays_away_when_its_successor_is_evicted)
{
	struct shelf *shelf = shelf_start(IN_MEMORY, 2 * MIB);
	struct kvp_stamp recent = { .time = 1000000 };

	shelf_put_many(shelf, (struct value){ 0, 1, 4096 }, 14);
	require_ok(shelf_do(shelf, KVP_STORE_FLUSH, 0));
	/* Its neighbours keep the old copy's region from being cleaned. */
	for (uint32_t id = 1; id < 14; id++) {
		struct kvp_key key = key_of(id);

		require(kvp_store_probe(shelf->store, &key, &recent));
	}
	require_ok(shelf_put(shelf, (struct value){ 0, 2, 4096 }));
	shelf_put_many(shelf, (struct value){ 100, 1, 4096 }, 1000);
	require_ok(shelf_do(shelf, KVP_STORE_FLUSH, 0));
	shelf_crash(shelf);
	require(shelf_count(shelf, (struct value){ 0, 1, 4096 }, 14) == 13 &&
		!shelf_probe(shelf, 0));
	shelf_destroy(shelf);
}
END_TEST

START_TEST(test_resizing_keeps_the_values_that_are_worth_most)
{
	struct shelf *shelf = shelf_start(_i, 4 * MIB);
	struct value value = { 0, 1, 8192 };
	uint32_t nr_kept;

	shelf_put_many(shelf, value, 300);
	shelf->config.size_bytes = 8 * MIB;
	shelf_reopen(shelf);
	shelf_put_many(shelf, (struct value){ 300, 1, 8192 }, 300);
	require(shelf_count(shelf, value, 600) == 600);
	shelf->config.size_bytes = 2 * MIB;
	shelf_reopen(shelf);
	nr_kept = shelf_stats(shelf).capacity_bytes / value.len_bytes;
	require(shelf_stats(shelf).file_bytes <= 2 * MIB);
	require(shelf_count(shelf, (struct value){ 600 - nr_kept, 1, 8192 }, nr_kept) == nr_kept);
	/* Without a size it keeps its own, whatever the default. */
	shelf->config.size_bytes = 0;
	shelf->config.default_bytes = 3 * MIB;
	shelf_reopen(shelf);
	require(shelf_stats(shelf).size_bytes == 2 * MIB);
	shelf->config.default_bytes = MIB;
	shelf_reopen(shelf);
	require(shelf_stats(shelf).size_bytes == 2 * MIB);
	shelf_destroy(shelf);
}
END_TEST

START_TEST(test_a_size_that_its_regions_do_not_suit_starts_it_afresh)
{
	struct shelf *shelf = shelf_start(ON_URING, GIB);

	require_ok(shelf_put(shelf, (struct value){ 0, 1, 10 }));
	shelf->config.size_bytes = MIB;
	shelf_reopen(shelf);
	require(shelf_has_logged(shelf, "starts empty") && !shelf_probe(shelf, 0));
	require_ok(shelf_put(shelf, (struct value){ 1, 1, 10 }));
	shelf_reopen(shelf);
	require(shelf_stats(shelf).nr_values == 1);
	shelf_destroy(shelf);
}
END_TEST

START_TEST(test_it_evicts_rather_than_pass_its_memory)
{
	struct shelf *shelf = shelf_start(IN_MEMORY, 8 * MIB);
	struct value value = { 0, 1, 10 };
	uint64_t nr_values;

	shelf_put_many(shelf, value, 8000);
	shelf_put_many(shelf, (struct value){ 8000, 1, 300000 }, 3);
	for (uint64_t limit_bytes = MIB; limit_bytes >= 128 * KIB; limit_bytes /= 2) {
		kvp_store_limit_memory(shelf->store, limit_bytes);
		require(shelf_stats(shelf).memory_bytes <= limit_bytes);
		shelf_validate(shelf);
		nr_values = shelf_stats(shelf).nr_values - 3;
		require(nr_values > limit_bytes / 1000);
		for (uint32_t id = 0; id < 8000; id++)
			require(!shelf_probe(shelf, id) == (id < 8000 - nr_values));
	}
	require(shelf_count(shelf, (struct value){ 8000, 1, 300000 }, 3) == 3);
	require(shelf_count(shelf, value, 8000) == shelf_stats(shelf).nr_values - 3);
	shelf_put_many(shelf, value, 2000);
	shelf_validate(shelf);
	shelf_destroy(shelf);
}
END_TEST

START_TEST(test_with_the_memory_that_it_asks_for_it_evicts_nothing)
{
	struct shelf *shelf = shelf_create(IN_MEMORY, 8 * MIB);

	shelf->config.memory_bytes = 0;
	require_ok(shelf_open(shelf));
	for (uint32_t id = 0; id < 15000; id += 1000) {
		kvp_store_limit_memory(shelf->store, kvp_store_ideal_memory(shelf->store));
		shelf_put_many(shelf, (struct value){ id, 1, 10 }, 1000);
	}
	require(!shelf_stats(shelf).evictions);
	shelf_validate(shelf);
	shelf_destroy(shelf);
}
END_TEST

START_TEST(test_namespaces_count_against_its_memory)
{
	struct shelf *shelf = shelf_start(IN_MEMORY, 4 * MIB);

	for (int round = 0; round < 2; round++) {
		for (uint32_t id = 0; id < 1000; id++) {
			struct call *call = call_create(KVP_STORE_PUT, (struct value){ id, 1, 10 });

			memcpy(call->req.space.tenant, &id, sizeof(id));
			require_ok(call_finish(call_submit(shelf, call)));
		}
		shelf_validate(shelf);
		shelf->config.memory_bytes = 0;
		shelf_reopen(shelf);
		require(shelf_stats(shelf).nr_values > 50);
	}
	shelf_destroy(shelf);
}
END_TEST

START_TEST(test_reopening_reads_only_directories)
{
	struct shelf *shelf = shelf_start(IN_MEMORY, 32 * MIB);
	struct kvp_store_stats stats;

	shelf_put_many(shelf, (struct value){ 0, 1, 200 }, 60000);
	shelf_reopen(shelf);
	stats = shelf_stats(shelf);
	require(stats.nr_values == 60000 && stats.read_bytes < stats.nr_values * 130);
	require(shelf_count(shelf, (struct value){ 59000, 1, 200 }, 1000) == 1000);
	/* Its index is one chunk now, which must still shrink by parts. */
	kvp_store_limit_memory(shelf->store, 6 * MIB);
	require(shelf_stats(shelf).nr_values > 30000);
	shelf_validate(shelf);
	shelf_destroy(shelf);
}
END_TEST

START_TEST(test_values_of_unlike_prospects_are_kept_apart_at_no_cost_in_capacity)
{
	static const uint8_t classes[] = { KVP_CLASS_TURN, KVP_CLASS_SHARED, KVP_CLASS_NEVER };
	struct shelf *shelf = shelf_start(IN_MEMORY, 8 * MIB);
	uint32_t nr_held = shelf_stats(shelf).capacity_bytes / 8192, count = 2 * nr_held;

	for (uint32_t id = 0; id < count; id++) {
		struct call *call = call_create(KVP_STORE_PUT, (struct value){ id, 1, 8192 });

		call->req.stamp.class = classes[id % ARRAY_SIZE(classes)];
		require_ok(call_finish(call_submit(shelf, call)));
	}
	shelf_reopen(shelf);
	require(shelf_count(shelf, (struct value){ count - nr_held, 1, 8192 }, nr_held) == nr_held);
	for (uint32_t id = count - 30; id + 1 < count; id++) {
		struct kvp_key key = key_of(id), other = key_of(id + 1);

		require(kvp_store_find(shelf->store, &key)->piece.region !=
			kvp_store_find(shelf->store, &other)->piece.region);
	}
	shelf_destroy(shelf);
}
END_TEST

/* As they come, each tiny one leaves most of a page empty before the next whole page. */
START_TEST(test_tiny_values_between_whole_pages_cost_no_capacity)
{
	struct shelf *shelf = shelf_create(IN_MEMORY, 2 * MIB);
	uint32_t nr_pairs;

	shelf->config.memory_bytes = 256 * KIB;
	require_ok(shelf_open(shelf));
	nr_pairs = shelf_stats(shelf).capacity_bytes / (4096 + kvp_store_cost(shelf->store, 700));
	for (uint32_t id = 0; id < 2 * nr_pairs; id++)
		require_ok(shelf_put(shelf, (struct value){ id, 1, id % 2 ? 4096 : 700 }));
	require(!shelf_stats(shelf).evictions);
	shelf_reopen(shelf);
	for (uint32_t id = 0; id < 2 * nr_pairs; id++)
		require_ok(shelf_get(shelf, (struct value){ id, 1, id % 2 ? 4096 : 700 }));
	shelf_destroy(shelf);
}
END_TEST

void store_add_space(TCase *tcase)
{
	tcase_add_test(tcase, test_tiny_values_between_whole_pages_cost_no_capacity);
	tcase_add_test(tcase,
		       test_values_of_unlike_prospects_are_kept_apart_at_no_cost_in_capacity);
	tcase_add_test(tcase, test_reopening_reads_only_directories);
	tcase_add_loop_test(tcase, test_most_of_the_size_is_capacity, 0, 5);
	tcase_add_loop_test(tcase, test_it_holds_exactly_what_an_ideal_cache_of_its_capacity_would,
			    0, 2);
	tcase_add_loop_test(tcase, test_usage_is_bounded_and_remembered_across_restarts, 0,
			    NR_BACKINGS);
	tcase_add_loop_test(tcase, test_tiny_values_share_pages_even_when_put_one_by_one,
			    ON_THREADS, NR_BACKINGS);
	tcase_add_test(tcase, test_frequent_flushes_and_restarts_waste_little);
	tcase_add_loop_test(tcase, test_a_full_store_takes_a_value_of_its_whole_capacity, 0, 2);
	tcase_add_loop_test(tcase, test_awkward_lengths_still_find_room, 0, 5);
	tcase_add_test(tcase, test_an_invalidated_namespace_gives_its_room_up_first);
	tcase_add_loop_test(tcase, test_a_value_that_was_forgotten_and_then_deleted_stays_away, 0,
			    NR_LOSSES);
	tcase_add_test(tcase, test_a_replaced_value_stays_away_when_its_successor_is_evicted);
	tcase_add_loop_test(tcase, test_resizing_keeps_the_values_that_are_worth_most, ON_THREADS,
			    NR_BACKINGS);
	tcase_add_test(tcase, test_a_size_that_its_regions_do_not_suit_starts_it_afresh);
	tcase_add_test(tcase, test_it_evicts_rather_than_pass_its_memory);
	tcase_add_test(tcase, test_with_the_memory_that_it_asks_for_it_evicts_nothing);
	tcase_add_test(tcase, test_namespaces_count_against_its_memory);
}
