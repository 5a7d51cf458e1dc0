/* arguments.c - malformed batches, and those of other versions of the header. */
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include "tests/blocks/cases.h"
#include "tests/support/sandbox.h"

/* With that one change, neither way takes the batch. */
#define require_refused(field, value, cause) \
	do { \
		__typeof__(field) former = (field); \
\
		(field) = (value); \
		require_error(kvp_blocks_run(batch), -EINVAL, cause); \
		require_error(kvp_block_queue_submit(queue, batch), -EINVAL, cause); \
		(field) = former; \
	} while (0)

static void check_header(struct kvp_block_queue *queue, struct kvp_block_batch *batch)
{
	require_refused(batch->size, 0, "kvp_block_batch.size");
	require_refused(batch->op, 0, "unknown operation");
	require_refused(batch->op, KVP_BLOCK_DELETE + 1, "unknown operation");
	require_refused(batch->flags, 1u << 3, "flags");
	require_refused(batch->hint, KVP_REUSE_NEVER + 1, "hint");
	require_refused(batch->space, NULL, "namespace is NULL");
	require_refused(batch->items, NULL, "items is NULL");
	require_refused(batch->nr_items, KVP_MAX_BATCH_BLOCKS + 1, "limit");
	require_refused(batch->parent, ((struct kvp_bytes){ "key", 3 }), "KVP_BLOCKS_CHAIN");
	batch->flags = KVP_BLOCKS_CHAIN;
	require_refused(batch->parent, ((struct kvp_bytes){ NULL, 3 }), "parent");
	require_refused(batch->parent, ((struct kvp_bytes){ "key", 0 }), "parent");
}

static void check_last_item(struct kvp_block_queue *queue, struct kvp_block_batch *batch,
			    struct kvp_segment *segment)
{
	struct kvp_block_item *item = &batch->items[2];

	require_refused(batch->items->size, 8, "kvp_block_item.size");
	require_refused(item->size, 0, "item 2 has the size");
	require_refused(item->reserved, 1, "reserved field of item 2");
	require_refused(item->key.data, NULL, "key of item 2");
	require_refused(item->key.len_bytes, 0, "key of item 2");
	require_refused(item->key.len_bytes, KVP_MAX_KEY_BYTES + 1, "key of item 2");
	require_refused(item->segments, NULL, "item 2 has 1 segments");
	require_refused(item->nr_segments, 0, "item 2 has a value of 0 bytes");
	require_refused(segment->data, NULL, "segment 0 of item 2");
	require_refused(segment->len_bytes, KVP_MAX_VALUE_BYTES + 1, "268435457 bytes");
	require_refused(segment->len_bytes, UINT64_MAX, "overflows");
}

START_TEST(test_a_malformed_batch_is_refused_and_nothing_is_done)
{
	struct client client = client_open(PLACE_RAM_ONLY, MIB, 0);
	struct parcel *parcel = parcel_fill(parcel_create(client.space, KVP_BLOCK_PUT, 0, 3, 8), 1);
	struct kvp_segment wrapping[] = { { parcel, INT64_MAX },
					  { parcel, INT64_MAX },
					  { parcel, 10 } };
	struct kvp_block_batch *batch = &parcel->batch;
	struct kvp_block_queue *queue;

	require_ok(kvp_block_queue_create(client.pager, &queue));
	require_refused(batch, NULL, "kvp_block_batch is NULL");
	check_header(queue, batch);
	check_last_item(queue, batch, &parcel->segments[2]);
	batch->items->segments = wrapping;
	require_refused(batch->items->nr_segments, 3, "segment 1 of item 0 overflows");
	require(!kvp_block_queue_reap(queue, &batch, 1, -1));
	require(!client_stats(&client).cache_blocks && batch->items->status == 1);
	parcel_free(parcel);
	client_close(&client);
}
END_TEST

START_TEST(test_bad_calls_on_queues_are_refused)
{
	struct client client = client_open(PLACE_RAM_ONLY, MIB, 0);
	struct client other = client_open(PLACE_RAM_ONLY, MIB, 0);
	struct kvp_block_batch foreign = KVP_INIT(kvp_block_batch, .op = KVP_BLOCK_GET,
						  .space = other.space),
			       *batch;
	struct kvp_block_queue *queue;

	require_error(kvp_block_queue_create(NULL, &queue), -EINVAL, "pager is NULL");
	require_error(kvp_block_queue_create(client.pager, NULL), -EINVAL, "out is NULL");
	require_ok(kvp_block_queue_create(client.pager, &queue));
	require_error(kvp_block_queue_submit(queue, &foreign), -EINVAL, "different pagers");
	require_error(kvp_block_queue_submit(NULL, &foreign), -EINVAL, "queue is NULL");
	require_error(kvp_block_queue_reap(NULL, &batch, 1, 0), -EINVAL, "queue is NULL");
	require_error(kvp_block_queue_reap(queue, NULL, 1, 0), -EINVAL, "batches is NULL");
	require_error(kvp_block_queue_reap(queue, &batch, 0, 0), -EINVAL, "max_batches");
	require_error(kvp_block_queue_fd(NULL), -EINVAL, "queue is NULL");
	kvp_block_queue_free(NULL);
	sandbox_refuse(SYS_eventfd2, EMFILE);
	require_error(kvp_block_queue_create(client.pager, &queue), -EMFILE, "descriptor");
	client_close(&other);
	client_close(&client);
}
END_TEST

START_TEST(test_structs_of_other_versions_are_understood)
{
	struct client client = client_open(PLACE_RAM_ONLY, MIB, 0);
	struct {
		struct kvp_block_item item;
		uint64_t newer;
	} items[2] = { 0 };
	struct {
		struct kvp_block_batch batch;
		uint64_t newer;
	} longer = { { .size = sizeof(longer),
		       .op = KVP_BLOCK_PROBE,
		       .space = client.space,
		       .items = &items->item,
		       .nr_items = 2 },
		     0 };
	const uint64_t keys[] = { 0, 1 };

	require(!put_one(client.space, 0, 0, 1, 33));
	for (int i = 0; i < 2; i++)
		items[i].item =
			(struct kvp_block_item){ .size = sizeof(*items), .key = { &keys[i], 8 } };
	require_ok(kvp_blocks_run(&longer.batch));
	require(items[0].item.value_bytes == 33 && items[1].item.status == -ENOENT);
	require(longer.batch.nr_leading == 1);
	items[1].newer = 1;
	require_error(kvp_blocks_run(&longer.batch), -E2BIG, "kvp_block_item");
	items[1].newer = 0;
	longer.newer = 1;
	require_error(kvp_blocks_run(&longer.batch), -E2BIG, "kvp_block_batch");
	longer.batch.size = offsetof(struct kvp_block_batch, nr_leading);
	longer.batch.nr_leading = 77;
	require_ok(kvp_blocks_run(&longer.batch));
	require(longer.batch.nr_leading == 77);
	client_close(&client);
}
END_TEST

static bool is_refused_in_child(struct client *client, struct kvp_block_queue *queue,
				struct kvp_block_batch *batch)
{
	bool refused = kvp_blocks_run(batch) == -ECHILD &&
		       kvp_block_queue_submit(queue, batch) == -ECHILD &&
		       kvp_block_queue_reap(queue, &batch, 1, -1) == -ECHILD &&
		       kvp_block_queue_create(client->pager, &queue) == -ECHILD;

	kvp_block_queue_free(queue);
	return refused;
}

START_TEST(test_a_child_process_is_refused_and_the_parent_unharmed)
{
	struct client client = client_open(PLACE_URING, 4 * MIB, 4 * MIB);
	struct parcel *parcel = parcel_create(client.space, KVP_BLOCK_GET, 0, 1, 9000);
	struct kvp_block_queue *queue;
	pid_t child;
	int status;

	require(!put_one(client.space, 0, 0, 1, 9000));
	queue = client_launch(&client, &parcel->batch);
	child = fork();
	if (!child)
		_exit(!is_refused_in_child(&client, queue, &parcel->batch));
	require(waitpid(child, &status, 0) == child && !status);
	client_land(queue);
	require(parcel_check(parcel, 1) == 1 && !get_one(client.space, 0, 0, 1, 9000));
	parcel_free(parcel);
	client_close(&client);
}
END_TEST

void add_block_argument_tests(TCase *tcase)
{
	tcase_add_test(tcase, test_a_malformed_batch_is_refused_and_nothing_is_done);
	tcase_add_test(tcase, test_bad_calls_on_queues_are_refused);
	tcase_add_test(tcase, test_structs_of_other_versions_are_understood);
	tcase_add_test(tcase, test_a_child_process_is_refused_and_the_parent_unharmed);
}
