/* values.c - what goes in comes out, in the order of the requests. */
#include "tests/store/cases.h"
#include "tests/store/shelf.h"

START_TEST(test_values_of_any_length_survive_reopening)
{
	static const uint32_t lengths[] = {
		1,     2,     100,   4095,  4096,   4097,    8192,
		16383, 16384, 16385, 65536, 100001, 2 * MIB, 5 * MIB + 1
	};
	struct shelf *shelf = shelf_create(_i % NR_BACKINGS, 16 * MIB);

	if (_i >= NR_BACKINGS)
		shelf->config.memory_bytes = KVP_STORE_MIN_MEMORY_BYTES;
	require_ok(shelf_open(shelf));
	for (uint32_t i = 0; i < ARRAY_SIZE(lengths); i++)
		require_ok(shelf_put(shelf, (struct value){ i, 1, lengths[i] }));
	for (int round = 0; round < 2; round++) {
		for (uint32_t i = 0; i < ARRAY_SIZE(lengths); i++) {
			require(shelf_probe(shelf, i) == lengths[i]);
			require_ok(shelf_get(shelf, (struct value){ i, 1, lengths[i] }));
		}
		shelf_reopen(shelf);
	}
	require(shelf_stats(shelf).nr_values == ARRAY_SIZE(lengths));
	shelf_destroy(shelf);
}
END_TEST

/* Cuts the call's memory into @segments: aligned ones, odd ones and empty ones. */
static void cut_up(struct call *call, struct iovec *segments, uint32_t max_segments,
		   uint64_t *random)
{
	uint32_t count = 0;

	for (size_t at = 0; at < call->whole.iov_len; count++) {
		size_t choices[] = { 0, 1 + kvp_random_below(random, 9000), -at % DISK_PAGE,
				     DISK_PAGE, 3 * DISK_PAGE };
		size_t len_bytes = choices[kvp_random_below(random, ARRAY_SIZE(choices))];

		if (count + 1 == max_segments || len_bytes > call->whole.iov_len - at)
			len_bytes = call->whole.iov_len - at;
		segments[count] = (struct iovec){ (char *)call->whole.iov_base + at, len_bytes };
		at += len_bytes;
	}
	call->req.segments = segments;
	call->req.nr_segments = count;
}

START_TEST(test_segments_may_have_any_number_length_and_alignment)
{
	struct shelf *shelf = shelf_start(_i, 8 * MIB);
	uint64_t random = test_seed(_i);
	struct iovec segments[400];

	for (uint32_t id = 0; id < 40; id++) {
		struct value value = { id, 1, 1 + kvp_random_below(&random, id % 4 ? 30000 : MIB) };
		struct call *call = call_create(KVP_STORE_PUT, value);

		cut_up(call, segments, ARRAY_SIZE(segments), &random);
		require_ok(call_finish(call_submit(shelf, call)));
		call = call_create(KVP_STORE_GET, value);
		call->req.flags = id % 3 ? 0 : KVP_STORE_BOUNCE;
		cut_up(call, segments, ARRAY_SIZE(segments), &random);
		require_ok(call_wait(call_submit(shelf, call)));
		require(value_matches(value, call->whole.iov_base));
		call_free(call);
	}
	shelf_validate(shelf);
	shelf_destroy(shelf);
}
END_TEST

START_TEST(test_the_longest_value_streams_through_the_least_memory)
{
	struct shelf *shelf = shelf_create(ON_URING, 2 * GIB);
	struct value part = { 1, 1, MIB };
	struct call *put = call_create(KVP_STORE_PUT, part),
		    *get = call_create(KVP_STORE_GET, part);
	struct iovec segments[257];

	shelf->config.memory_bytes = KVP_STORE_MIN_MEMORY_BYTES;
	require_ok(shelf_open(shelf));
	for (size_t i = 0; i < ARRAY_SIZE(segments); i++)
		segments[i] = put->whole;
	put->req.segments = get->req.segments = segments;
	put->req.nr_segments = 257;
	require_error(call_wait(call_submit(shelf, put)), -EFBIG, "256 MiB");
	put->req.nr_segments = get->req.nr_segments = 256;
	require_ok(call_finish(call_submit(shelf, put)));
	shelf_reopen(shelf);
	/* Each part is verified where it lands, and all are alike. */
	for (size_t i = 0; i < ARRAY_SIZE(segments); i++)
		segments[i] = get->whole;
	require_ok(call_wait(call_submit(shelf, get)));
	require(get->req.value_bytes == 256 * MIB && value_matches(part, get->whole.iov_base));
	call_free(get);
	shelf_destroy(shelf);
}
END_TEST

START_TEST(test_bad_requests_name_their_cause)
{
	struct shelf *shelf = shelf_start(IN_MEMORY, MIB);
	struct call *call = call_create(KVP_STORE_GET, (struct value){ 1, 1, 99 });

	require_error(shelf_do(shelf, KVP_STORE_GET, 1), -ENOENT, "no value");
	require_error(shelf_do(shelf, KVP_STORE_PUT, 1), -EINVAL, "empty");
	require_error(shelf_do(shelf, KVP_STORE_FLUSH + 1, 1), -EINVAL, "operation");
	require_ok(shelf_do(shelf, KVP_STORE_DELETE, 1));
	require_ok(shelf_do(shelf, KVP_STORE_INVALIDATE, 1));
	require_ok(shelf_put(shelf, (struct value){ 1, 1, 100 }));
	require_error(call_wait(call_submit(shelf, call)), -ERANGE, "longer");
	require(call->req.value_bytes == 100);
	call_free(call);
	require_error(shelf_put(shelf, (struct value){ 1, 2, MIB }), -EFBIG, "too small");
	require(!shelf_probe(shelf, 1));
	shelf_reopen(shelf);
	require(!shelf_probe(shelf, 1));
	shelf_destroy(shelf);
}
END_TEST

START_TEST(test_requests_take_effect_in_order_before_the_disk_has_answered)
{
	struct shelf *shelf = shelf_start(IN_MEMORY, 4 * MIB);
	struct value first = { 1, 1, 50000 }, second = { 1, 2, 300 }, other = { 5, 1, 4096 };
	struct call *calls[5];

	require_ok(shelf_put(shelf, other));
	disk_stall(shelf->disk, DISK_WRITE);
	calls[0] = call_submit(shelf, call_create(KVP_STORE_PUT, first));
	require_ok(shelf_get(shelf, first));
	calls[1] = call_submit(shelf, call_create(KVP_STORE_DELETE, first));
	require(!shelf_probe(shelf, 1) && shelf_get(shelf, first) == -ENOENT);
	calls[2] = call_submit(shelf, call_create(KVP_STORE_PUT, second));
	require_ok(shelf_get(shelf, second));
	require_ok(shelf_get(shelf, other));
	calls[3] = call_submit(shelf, call_create(KVP_STORE_INVALIDATE, first));
	require(!shelf_probe(shelf, 1) && !shelf_probe(shelf, 5));
	calls[4] = call_submit(shelf, call_create(KVP_STORE_PUT, first));
	require_ok(shelf_get(shelf, first));
	disk_stall(shelf->disk, 0);
	for (size_t i = 0; i < ARRAY_SIZE(calls); i++)
		require_ok(call_finish(calls[i]));
	shelf_reopen(shelf);
	require_ok(shelf_get(shelf, first));
	require(!shelf_probe(shelf, 5));
	shelf_destroy(shelf);
}
END_TEST

START_TEST(test_a_get_keeps_its_value_while_that_is_replaced_and_cleaned_around)
{
	struct shelf *shelf = shelf_start(IN_MEMORY, MIB);
	struct value old = { 1, 1, 100000 };
	struct call *get;

	require_ok(shelf_put(shelf, old));
	disk_stall(shelf->disk, DISK_READ);
	get = call_submit(shelf, call_create(KVP_STORE_GET, old));
	require_ok(shelf_put(shelf, (struct value){ 1, 2, 100000 }));
	require_ok(shelf_do(shelf, KVP_STORE_FLUSH, 0));
	shelf_put_many(shelf, (struct value){ 2, 1, 8192 }, 40);
	disk_stall(shelf->disk, 0);
	require_ok(call_wait(get));
	require(value_matches(old, get->whole.iov_base));
	call_free(get);
	shelf_validate(shelf);
	shelf_destroy(shelf);
}
END_TEST

START_TEST(test_an_immutable_value_is_written_once)
{
	struct shelf *shelf = shelf_start(IN_MEMORY, 4 * MIB);
	struct value value = { 1, 1, 8192 };
	struct call *calls[3];

	disk_stall(shelf->disk, DISK_WRITE);
	for (size_t i = 0; i < ARRAY_SIZE(calls); i++) {
		calls[i] = call_create(KVP_STORE_PUT, value);
		calls[i]->req.flags = KVP_STORE_IMMUTABLE;
	}
	call_submit(shelf, calls[0]);
	call_submit(shelf, calls[1]);
	disk_stall(shelf->disk, 0);
	require_ok(call_finish(calls[0]));
	require_ok(call_finish(calls[1]));
	require_ok(call_wait(call_submit(shelf, calls[2])));
	require(shelf_stats(shelf).put_bytes == value.len_bytes);
	require_ok(shelf_do(shelf, KVP_STORE_INVALIDATE, 1));
	require_ok(call_finish(call_submit(shelf, calls[2])));
	require_ok(shelf_get(shelf, value));
	shelf_destroy(shelf);
}
END_TEST

START_TEST(test_an_invalidation_is_durable_and_writes_only_the_superblocks)
{
	struct shelf *shelf = shelf_start(IN_MEMORY, 8 * MIB);
	struct value value = { 0, 1, 1000 };
	uint64_t written_bytes;

	shelf_put_many(shelf, value, 4000);
	require_ok(shelf_do(shelf, KVP_STORE_FLUSH, 0));
	written_bytes = shelf_stats(shelf).written_bytes;
	/* Both wait behind a put, so the writer has no idle moment to sweep in. */
	disk_stall(shelf->disk, DISK_WRITE);
	{
		struct call *calls[] = {
			call_submit(shelf,
				    call_create(KVP_STORE_PUT, (struct value){ 4001, 1, 4096 })),
			call_submit(shelf,
				    call_create(KVP_STORE_INVALIDATE, (struct value){ .id = 1 })),
			call_submit(shelf, call_create(KVP_STORE_FLUSH, (struct value){ 0 })),
		};

		disk_stall(shelf->disk, 0);
		for (size_t i = 0; i < ARRAY_SIZE(calls); i++)
			require_ok(call_finish(calls[i]));
	}
	/* Two superblocks; and for that put its page and two states. */
	require(shelf_stats(shelf).written_bytes - written_bytes == 5 * DISK_PAGE);
	require(shelf_stats(shelf).nr_values == 3000);
	shelf_crash(shelf);
	for (uint32_t id = 0; id < 4002; id++)
		require(!shelf_probe(shelf, id) == (id % NR_SPACES == 1 || id == 4000));
	require_ok(shelf_put(shelf, (struct value){ 1, 2, 10 }));
	shelf_reopen(shelf);
	require_ok(shelf_get(shelf, (struct value){ 1, 2, 10 }));
	require(shelf_stats(shelf).nr_values == 3001);
	shelf_destroy(shelf);
}
END_TEST

START_TEST(test_more_invalidations_than_the_superblock_holds)
{
	struct shelf *shelf = shelf_start(IN_MEMORY, 4 * MIB);
	struct call *calls[3 * KVP_DISK_TOMBSTONES];

	for (int op = 0; op < 2; op++) {
		for (uint32_t id = op; id < ARRAY_SIZE(calls); id++) {
			calls[id] = call_create(op ? KVP_STORE_INVALIDATE : KVP_STORE_PUT,
						(struct value){ id, 1, 10 });
			memcpy(calls[id]->req.space.tenant, &id, sizeof(id));
			call_submit(shelf, calls[id]);
		}
		for (uint32_t id = op; id < ARRAY_SIZE(calls); id++)
			require_ok(call_finish(calls[id]));
		require_ok(shelf_do(shelf, KVP_STORE_FLUSH, 0));
	}
	shelf_crash(shelf);
	require(shelf_stats(shelf).nr_values == 1 && shelf_probe(shelf, 0));
	shelf_destroy(shelf);
}
END_TEST

void store_add_values(TCase *tcase)
{
	tcase_add_loop_test(tcase, test_values_of_any_length_survive_reopening, 0, 2 * NR_BACKINGS);
	tcase_add_loop_test(tcase, test_segments_may_have_any_number_length_and_alignment, 0,
			    NR_BACKINGS);
	tcase_add_loop_test(tcase, test_the_longest_value_streams_through_the_least_memory, 0,
			    !HUNTING_RACES);
	tcase_add_test(tcase, test_bad_requests_name_their_cause);
	tcase_add_test(tcase, test_requests_take_effect_in_order_before_the_disk_has_answered);
	tcase_add_test(tcase, test_a_get_keeps_its_value_while_that_is_replaced_and_cleaned_around);
	tcase_add_test(tcase, test_an_immutable_value_is_written_once);
	tcase_add_test(tcase, test_an_invalidation_is_durable_and_writes_only_the_superblocks);
	tcase_add_test(tcase, test_more_invalidations_than_the_superblock_holds);
}
