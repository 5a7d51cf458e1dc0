/*
 * fixture.c - a store that an earlier release wrote can still be read.
 *
 * Each format version keeps a file in fixtures/. KVP_TEST_WRITE_FIXTURE=PATH writes the
 * same content in today's format, to be compressed with gzip -9n for a new version.
 */
#include <stdio.h>

#include "tests/store/cases.h"
#include "tests/store/shelf.h"

#define NR_KEYS 120
#define DELETED 4
#define REPLACED 5
#define INVALIDATED 3 /* namespace */
#define REVIVED 7 /* put into it afterwards */

static const uint32_t versions[] = { 1 };

/* One that spans regions, one that is whole pages, one that crosses a page, and tiny ones. */
static struct value value_of(uint32_t id)
{
	static const uint32_t lengths[] = { 70001, 8192, 5000 };
	bool is_gone = id == DELETED || (id % NR_SPACES == INVALIDATED && id != REVIVED);
	uint32_t len_bytes = id < ARRAY_SIZE(lengths) ? lengths[id] : id;

	return (struct value){ id, id == REPLACED || id == REVIVED ? 2 : 1,
			       is_gone ? 0 : len_bytes };
}

/* Unlike other values, these compress. */
static char byte_of(struct value value, uint32_t at)
{
	return (char)(value.id * 7 + value.version + at % 251);
}

static struct call *start_put(struct shelf *shelf, struct value value)
{
	struct call *call = call_create(KVP_STORE_PUT, value);

	for (uint32_t at = 0; at < value.len_bytes; at++)
		((char *)call->whole.iov_base)[at] = byte_of(value, at);
	call->req.stamp = (struct kvp_stamp){ .time = 9, .depth = value.id, .class = 1 };
	return call_submit(shelf, call);
}

/* The invalidation is committed before it is swept, so the superblock keeps its tombstone. */
static void end_some(struct shelf *shelf)
{
	struct call *calls[5];

	disk_stall(shelf->disk, DISK_WRITE);
	calls[0] = start_put(shelf, value_of(REPLACED));
	calls[1] = call_submit(shelf, call_create(KVP_STORE_DELETE, value_of(DELETED)));
	calls[2] = call_submit(shelf, call_create(KVP_STORE_INVALIDATE, value_of(INVALIDATED)));
	calls[3] = start_put(shelf, value_of(REVIVED));
	calls[4] = call_submit(shelf, call_create(KVP_STORE_FLUSH, value_of(DELETED)));
	disk_stall(shelf->disk, 0);
	for (size_t i = 0; i < ARRAY_SIZE(calls); i++)
		require_ok(call_finish(calls[i]));
}

static void check_content(struct shelf *shelf)
{
	uint32_t nr_values = 0;

	for (uint32_t id = 0; id < NR_KEYS; id++) {
		struct value value = value_of(id);
		struct call *call = call_submit(shelf, call_create(KVP_STORE_GET, value));

		require(call_wait(call) == (value.len_bytes ? 0 : -ENOENT));
		require(call->req.value_bytes == value.len_bytes);
		for (uint32_t at = 0; at < value.len_bytes; at++)
			require(((char *)call->whole.iov_base)[at] == byte_of(value, at));
		nr_values += value.len_bytes != 0;
		call_free(call);
	}
	require(shelf_stats(shelf).nr_values == nr_values && !shelf_stats(shelf).checksum_errors);
}

START_TEST(test_the_fixtures_content_can_be_written_today)
{
	struct shelf *shelf = shelf_start(IN_MEMORY, MIB);
	const char *path = getenv("KVP_TEST_WRITE_FIXTURE");

	for (uint32_t id = 0; id < NR_KEYS; id++) {
		struct value value = { id, 1,
				       value_of(id).len_bytes ? value_of(id).len_bytes : id };

		require_ok(call_finish(start_put(shelf, value)));
	}
	require_ok(shelf_do(shelf, KVP_STORE_FLUSH, 0));
	end_some(shelf);
	disk_cut(shelf->disk);
	if (path) {
		FILE *file = fopen(path, "wb");

		require(file && fwrite(shelf->disk->durable.bytes, shelf->disk->durable.len_bytes,
				       1, file));
		require(!fclose(file));
	}
	shelf_crash(shelf);
	check_content(shelf);
	require(versions[ARRAY_SIZE(versions) - 1] == KVP_DISK_VERSION);
	shelf_destroy(shelf);
}
END_TEST

START_TEST(test_a_store_of_each_version_reads_whole)
{
	struct shelf *shelf = shelf_create(ON_URING, 0);
	char command[128];

	require(!setenv("COPY", shelf->path, 1));
	snprintf(command, sizeof(command), "gzip -dc tests/store/fixtures/v%u.store.gz >\"$COPY\"",
		 versions[_i]);
	require(!system(command));
	require_ok(shelf_open(shelf));
	require(shelf_stats(shelf).size_bytes == MIB);
	check_content(shelf);
	shelf_put_many(shelf, (struct value){ NR_KEYS, 1, 30000 }, 40);
	shelf_reopen(shelf);
	shelf_destroy(shelf);
}
END_TEST

void store_add_fixture(TCase *tcase)
{
	tcase_add_test(tcase, test_the_fixtures_content_can_be_written_today);
	tcase_add_loop_test(tcase, test_a_store_of_each_version_reads_whole, 0,
			    ARRAY_SIZE(versions));
}
