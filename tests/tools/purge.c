/* purge.c - kvpager purge, of everything and of one namespace. */
#include <ctype.h>
#include <stdio.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "tests/support/sandbox.h"
#include "tests/tools/cases.h"
#include "tests/tools/stock.h"

static uint64_t allocated_bytes(const struct stock *stock)
{
	struct stat info;

	require(!stat(stock->path, &info));
	return (uint64_t)info.st_blocks * 512;
}

static void require_empty_and_usable(struct stock *stock)
{
	ck_assert_uint_le(allocated_bytes(stock), 2 * KVP_DISK_HEAD_BYTES);
	for (uint32_t i = 0; i < STOCK_BLOCKS; i++)
		require(!stock_find(stock, i, 0));
	ck_assert_uint_eq(stock_figure(stock, 0, "fsck", "blocks"), 0);
	ck_assert_uint_eq(stock_count(stock, NULL), 0);
	stock_open(stock, 0);
	stock_put(stock, 5);
	stock_close(stock);
	ck_assert_uint_eq(stock_count(stock, NULL), 1);
}

static void purge_space(struct stock *stock, int status, const char *id, int nr_digits)
{
	char command[128];

	snprintf(command, sizeof(command), "purge --namespace %.*s", nr_digits, id);
	stock_run(stock, status, command);
}

START_TEST(test_everything_goes_but_the_size_limit)
{
	struct stock *stock = stock_filled();
	uint64_t before_bytes = allocated_bytes(stock);
	json_t *report = stock_report(stock, 0, "purge");

	ck_assert_double_eq(kvp_json_number(report, "blocks"), STOCK_BLOCKS);
	ck_assert_double_eq(kvp_json_number(report, "freed_bytes"),
			    before_bytes - allocated_bytes(stock));
	json_decref(report);
	require_empty_and_usable(stock);
	ck_assert_uint_eq(stock_figure(stock, 0, "stat", "size_bytes"), STOCK_BYTES);
	stock_destroy(stock);
}
END_TEST

START_TEST(test_a_store_too_damaged_to_open_is_purged)
{
	struct stock *stock = stock_filled();
	char *noise = memset(test_alloc(KVP_DISK_HEAD_BYTES, 1), 'x', KVP_DISK_HEAD_BYTES);

	if (_i) {
		stock_write_file(stock, 0, noise, KVP_DISK_HEAD_BYTES);
	} else {
		stock_flip(stock, kvp_disk_root_offset(0) + 40);
		stock_flip(stock, kvp_disk_root_offset(1) + 40);
	}
	purge_space(stock, 1, stock->ids[0], 48);
	assert_contains(stock->child.err, "purge all of it");
	stock_run(stock, 0, "purge");
	assert_contains(stock->child.out, "purged everything");
	require_empty_and_usable(stock);
	free(noise);
	stock_destroy(stock);
}
END_TEST

START_TEST(test_a_namespace_goes_for_good_and_may_be_filled_again)
{
	struct stock *stock = stock_filled();
	bool missing[STOCK_BLOCKS];
	char prefix[25] = "";

	for (int i = 0; i < 24; i++)
		prefix[i] = (char)toupper(stock->ids[1][i]);
	purge_space(stock, 0, prefix, 24);
	assert_contains(stock->child.out, "purged 100 blocks");
	assert_contains(stock->child.out, stock->ids[1]);
	/* Either superblock knows. */
	stock_flip(stock, kvp_disk_root_offset(_i) + 40);
	ck_assert_uint_eq(stock_figure(stock, 0, "stat", "blocks"), 200);
	stock_open(stock, 0);
	stock_put(stock, 1);
	stock_close(stock);
	stock_count(stock, missing);
	for (uint32_t i = 0; i < STOCK_BLOCKS; i++)
		require(missing[i] == (i % STOCK_SPACES == 1 && i != 1));
	ck_assert_uint_eq(stock_figure(stock, 0, "fsck", "blocks"), 201);
	stock_destroy(stock);
}
END_TEST

START_TEST(test_a_namespace_that_is_unclear_purges_nothing)
{
	struct stock *stock = stock_filled();
	struct stock_bytes before = stock_read_file(stock);

	purge_space(stock, 2, stock->ids[0], 16);
	assert_contains(stock->child.err, "2 namespaces begin with");
	purge_space(stock, 2, "0123456789", 10);
	assert_contains(stock->child.err, "no namespace begins with 0123456789");
	purge_space(stock, 2, "llama", 5);
	assert_contains(stock->child.err, "hexadecimal digits");
	stock_run(stock, 2, "purge --namespace=");
	assert_contains(stock->child.err, "needs a value");
	stock_require_unchanged(stock, before);
	stock_destroy(stock);
}
END_TEST

START_TEST(test_more_namespaces_than_a_superblock_has_room_for_stay_purged)
{
	struct stock *stock = stock_filled();
	struct stock_bytes file;
	struct kvp_disk_root root;

	purge_space(stock, 0, stock->ids[0], 48);
	file = stock_read_file(stock);
	require_ok(kvp_disk_root_decode(file.data, &root));
	while (root.nr_tombstones < KVP_DISK_TOMBSTONES)
		root.tombstones[root.nr_tombstones++] =
			(struct kvp_disk_tombstone){ .sequence = 1 };
	kvp_disk_root_encode(&root, file.data);
	for (unsigned int copy = 0; copy < 2; copy++)
		stock_write_file(stock, kvp_disk_root_offset(copy), file.data, KVP_DISK_PAGE_BYTES);
	purge_space(stock, 0, stock->ids[1], 48);
	purge_space(stock, 0, stock->ids[1], 48);
	assert_contains(stock->child.out, "purged 0 blocks");
	ck_assert_uint_eq(stock_figure(stock, 0, "fsck", "blocks"), 100);
	ck_assert_uint_eq(stock_count(stock, NULL), 100);
	free(file.data);
	stock_destroy(stock);
}
END_TEST

START_TEST(test_a_prefix_is_unclear_in_a_folder_with_its_own_store_and_a_tenants)
{
	struct stock *stock = stock_filled();
	char dir[PATH_MAX / 2], path[PATH_MAX];

	snprintf(dir, sizeof(dir), "%s/tenant-a", stock->dir);
	snprintf(path, sizeof(path), "%s/kvpager.store", dir);
	require(!mkdir(dir, 0700) && !link(stock->path, path));
	purge_space(stock, 2, stock->ids[2], 8);
	assert_contains(stock->child.err, "several stores");
	require(!unlink(path) && !rmdir(dir));
	ck_assert_uint_eq(stock_count(stock, NULL), STOCK_BLOCKS);
	stock_destroy(stock);
}
END_TEST

START_TEST(test_nothing_is_called_done_that_is_not_durable)
{
	struct stock *stock = stock_filled();

	stock_flip(stock, stock_find(stock, 0, 0));
	sandbox_refuse(SYS_fsync, EIO);
	stock_run(stock, 1, "fsck --repair");
	assert_contains(stock->child.err, "cannot sync");
	purge_space(stock, 1, stock->ids[0], 48);
	assert_contains(stock->child.err, "cannot sync");
	stock_run(stock, 1, "purge");
	assert_contains(stock->child.err, "cannot sync");
	stock_destroy(stock);
}
END_TEST

TCase *kvp_purge_case(void)
{
	TCase *tcase = tcase_create("purge");

	tcase_add_test(tcase, test_everything_goes_but_the_size_limit);
	tcase_add_loop_test(tcase, test_a_store_too_damaged_to_open_is_purged, 0, 2);
	tcase_add_loop_test(tcase, test_a_namespace_goes_for_good_and_may_be_filled_again, 0, 2);
	tcase_add_test(tcase, test_a_namespace_that_is_unclear_purges_nothing);
	tcase_add_test(tcase, test_more_namespaces_than_a_superblock_has_room_for_stay_purged);
	tcase_add_test(tcase,
		       test_a_prefix_is_unclear_in_a_folder_with_its_own_store_and_a_tenants);
	tcase_add_test(tcase, test_nothing_is_called_done_that_is_not_durable);
	return tcase;
}
