/* queues.c - batches that are submitted now and reaped later. */
#include <fcntl.h>
#include <poll.h>
#include <sched.h>

#include "tests/blocks/cases.h"
#include "tests/blocks/stall.h"

#define RAM_BYTES (8 * MIB)
#define STORE_BYTES (64 * MIB)
#define VALUE_BYTES (16 * KIB)

static struct kvp_block_queue *queue_of(const struct client *client)
{
	struct kvp_block_queue *queue;

	require_ok(kvp_block_queue_create(client->pager, &queue));
	return queue;
}

static struct parcel *submit(struct kvp_block_queue *queue, struct parcel *parcel, uint32_t flags)
{
	parcel->batch.flags = flags;
	require_ok(kvp_block_queue_submit(queue, &parcel->batch));
	return parcel;
}

static bool is_readable(const struct kvp_block_queue *queue, int timeout_ms)
{
	return poll(&(struct pollfd){ .fd = kvp_block_queue_fd(queue), .events = POLLIN }, 1,
		    timeout_ms) == 1;
}

START_TEST(test_batches_take_effect_in_the_order_of_their_submission)
{
	enum {
		NR_ROUNDS = 30,
		NR_ITEMS = 70
	};
	static const enum kvp_block_op ops[] = { KVP_BLOCK_PUT, KVP_BLOCK_GET, KVP_BLOCK_DELETE,
						 KVP_BLOCK_GET };
	struct client client = client_open(_i, RAM_BYTES, STORE_BYTES);
	struct kvp_block_queue *queue = queue_of(&client);
	struct kvp_block_batch *batches[7];
	struct parcel *parcels[NR_ROUNDS][4];
	int nr_reaped = 0, count;

	for (uint32_t round = 0; round < NR_ROUNDS; round++) {
		for (uint32_t i = 0; i < 4; i++) {
			struct parcel *parcel =
				parcel_create(client.space, ops[i], 0, NR_ITEMS, 3000);

			parcels[round][i] =
				submit(queue, parcel_fill(parcel, i ? UINT32_MAX : round),
				       round % 2 && has_store(&client) ? KVP_BLOCKS_DIRECT : 0);
		}
	}
	while ((count = kvp_block_queue_reap(queue, batches, ARRAY_SIZE(batches), -1)) > 0) {
		for (int i = 0; i < count; i++) {
			require(batches[i]->context == batches[i]);
			batches[i]->context = NULL;
		}
		nr_reaped += count;
	}
	require(!count && nr_reaped == 4 * NR_ROUNDS);
	for (uint32_t round = 0; round < NR_ROUNDS; round++) {
		require(parcel_check(parcels[round][1], round) == NR_ITEMS);
		require(!parcel_check(parcels[round][3], round));
		for (uint32_t i = 0; i < 4; i++)
			parcel_free(parcels[round][i]);
	}
	client_close(&client);
}
END_TEST

START_TEST(test_the_descriptor_is_readable_while_a_finished_batch_waits)
{
	struct client client = client_open(_i, RAM_BYTES, STORE_BYTES);
	struct kvp_block_queue *queue = queue_of(&client);
	struct parcel *empty = parcel_create(client.space, KVP_BLOCK_GET, 0, 0, 0);
	struct parcel *put = parcel_create(client.space, KVP_BLOCK_PUT, 0, 1, 100);
	struct kvp_block_batch *batch;
	int fd = kvp_block_queue_fd(queue);

	require(fcntl(fd, F_GETFD) == FD_CLOEXEC);
	require(!is_readable(queue, 0) && !kvp_block_queue_reap(queue, &batch, 1, -1));
	submit(queue, empty, 0);
	require(is_readable(queue, -1));
	submit(queue, parcel_fill(put, 1), 0);
	require_ok(kvp_pager_flush(client.pager));
	require(kvp_block_queue_reap(queue, &batch, 1, 0) == 1 && batch == &empty->batch);
	require(is_readable(queue, -1));
	require(kvp_block_queue_reap(queue, &batch, 1, 0) == 1 && batch == &put->batch);
	require(!is_readable(queue, 0) && put->batch.nr_leading == 1);
	kvp_block_queue_free(queue);
	require(fcntl(fd, F_GETFD) < 0);
	parcel_free(empty);
	parcel_free(put);
	client_close(&client);
}
END_TEST

/* There are more of them than workers. */
START_TEST(test_batches_that_wait_for_the_disk_hold_up_no_others)
{
	struct client client = client_open(_i, RAM_BYTES, STORE_BYTES);
	struct kvp_block_queue *queue = queue_of(&client);
	struct kvp_block_batch *batch;
	struct parcel *parcels[21];
	struct stall *stall;

	put_range(client.space, 0, 0, 20, 1, VALUE_BYTES);
	client_empty_ram(&client);
	require(!put_one(client.space, 0, 20, 1, VALUE_BYTES));
	stall = stall_begin(client.pager);
	for (uint64_t key = 0; key < ARRAY_SIZE(parcels); key++)
		parcels[key] = submit(
			queue, parcel_create(client.space, KVP_BLOCK_GET, key, 1, VALUE_BYTES), 0);
	require(kvp_block_queue_reap(queue, &batch, 1, -1) == 1 && batch == &parcels[20]->batch);
	require(!kvp_block_queue_reap(queue, &batch, 1, 5) && !is_readable(queue, 0));
	stall_end(stall);
	kvp_block_queue_free(queue);
	for (size_t i = 0; i < ARRAY_SIZE(parcels); i++) {
		require(parcel_check(parcels[i], 1) == 1);
		parcel_free(parcels[i]);
	}
	client_close(&client);
}
END_TEST

START_TEST(test_a_flush_covers_what_was_submitted)
{
	struct client client = client_open(_i, RAM_BYTES, STORE_BYTES);
	struct parcel *put = parcel_create(client.space, KVP_BLOCK_PUT, 0, 1000, VALUE_BYTES);

	submit(queue_of(&client), parcel_fill(put, 1), 0);
	require_ok(kvp_pager_flush(client.pager));
	require(client_stats(&client).store_put_bytes == 1000 * VALUE_BYTES);
	client_close(&client);
	parcel_free(put);
}
END_TEST

START_TEST(test_closing_finishes_the_batches_that_are_left)
{
	struct client client = client_open(_i, RAM_BYTES, STORE_BYTES);
	struct parcel *put = parcel_create(client.space, KVP_BLOCK_PUT, 0, 1000, VALUE_BYTES);
	struct parcel *get = parcel_create(client.space, KVP_BLOCK_GET, 0, 1000, VALUE_BYTES);
	struct kvp_block_queue *queue = queue_of(&client);

	queue_of(&client);
	submit(queue, parcel_fill(put, 1), 0);
	submit(queue, get, 0);
	kvp_namespace_close(client.space);
	kvp_pager_close(client.pager);
	free(client.rig);
	require(put->batch.nr_leading == 1000);
	require(parcel_check(get, 1) >= (has_store(&client) ? 1000 : 100));
	client = client_open(_i, RAM_BYTES, STORE_BYTES);
	require(get_range(client.space, 0, 0, 1000, 1, VALUE_BYTES) ==
		(has_store(&client) ? 1000 : 0));
	client_close(&client);
	parcel_free(put);
	parcel_free(get);
}
END_TEST

static void *invalidate(void *space)
{
	require_ok(kvp_namespace_invalidate(space));
	return NULL;
}

/* The stalled disk keeps most of the batch from taking effect until afterwards. */
START_TEST(test_an_invalidation_ends_puts_that_were_submitted_before_it)
{
	struct client client = client_open(_i, RAM_BYTES, STORE_BYTES);
	struct parcel *put = parcel_create(client.space, KVP_BLOCK_PUT, 0, 1000, VALUE_BYTES);
	struct kvp_block_queue *queue = queue_of(&client);
	struct stall *stall = stall_begin(client.pager);
	pthread_t thread;

	submit(queue, parcel_fill(put, 1), 0);
	while (!probe_one(client.space, 0))
		sched_yield();
	require(!pthread_create(&thread, NULL, invalidate, client.space));
	while (probe_one(client.space, 0))
		sched_yield();
	stall_end(stall);
	pthread_join(thread, NULL);
	client_land(queue);
	require(!get_range(client.space, 0, 0, 1000, 1, VALUE_BYTES));
	parcel_free(put);
	client_close(&client);
}
END_TEST

void add_block_queue_tests(TCase *tcase)
{
	add_everywhere(tcase, test_batches_take_effect_in_the_order_of_their_submission);
	add_everywhere(tcase, test_the_descriptor_is_readable_while_a_finished_batch_waits);
	add_with_store(tcase, test_batches_that_wait_for_the_disk_hold_up_no_others);
	add_heavy(tcase, test_a_flush_covers_what_was_submitted, PLACE_RAM_ONLY);
	add_heavy(tcase, test_closing_finishes_the_batches_that_are_left, NR_PLACES);
	add_heavy(tcase, test_an_invalidation_ends_puts_that_were_submitted_before_it,
		  PLACE_RAM_ONLY);
	add_with_daemon(tcase, test_batches_take_effect_in_the_order_of_their_submission);
	add_with_daemon(tcase, test_the_descriptor_is_readable_while_a_finished_batch_waits);
}
