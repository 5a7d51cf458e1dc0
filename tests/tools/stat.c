/* stat.c - kvpager stat, and how all three commands find, name and refuse a store. */
#include <fcntl.h>
#include <linux/capability.h>
#include <stdio.h>
#include <sys/file.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <unistd.h>

#include "blockstore/checksum.h"
#include "tests/tools/cases.h"
#include "tests/tools/stock.h"

static const char *const commands[] = { "stat", "fsck", "fsck --repair", "purge",
					"purge --namespace 0" };

static void all_refuse(struct stock *stock, const char *cause)
{
	for (size_t i = 0; i < ARRAY_SIZE(commands); i++) {
		stock_run(stock, 2, commands[i]);
		assert_contains(stock->child.err, cause);
		ck_assert_str_eq(stock->child.out, "");
	}
}

static const json_t *namespace_named(const json_t *report, const char *id)
{
	const json_t *spaces = json_object_get(report, "namespaces");

	for (size_t i = 0; i < json_array_size(spaces); i++)
		if (!strcmp(kvp_json_text(json_array_get(spaces, i), "id"), id))
			return json_array_get(spaces, i);
	return NULL;
}

START_TEST(test_counts_are_those_of_the_opened_store)
{
	struct stock *stock = stock_filled();
	uint64_t bytes[STOCK_SPACES] = { 0 };
	struct stock_bytes before;
	struct kvp_stats stats;
	json_t *report;

	stock_open(stock, 0);
	stock_delete(stock, 0);
	stock_put(stock, 1);
	require_ok(kvp_namespace_invalidate(stock->spaces[2]));
	stock_put(stock, 2);
	stock_close(stock);
	for (uint32_t i = 1; i < STOCK_BLOCKS; i++)
		bytes[i % STOCK_SPACES] +=
			i % STOCK_SPACES < 2 || i == 2 ? stock_block_bytes(i) : 0;

	before = stock_read_file(stock);
	report = stock_report(stock, 0, "stat");
	stock_require_unchanged(stock, before);
	stock_open(stock, 0);
	stats = stock_stats(stock);
	ck_assert(json_is_false(json_object_get(report, "in_use")));
	ck_assert_double_eq(kvp_json_number(report, "version"), 1);
	ck_assert_double_eq(kvp_json_number(report, "size_bytes"), STOCK_BYTES);
	ck_assert_double_eq(kvp_json_number(report, "file_bytes"), stats.store_file_bytes);
	ck_assert_double_eq(kvp_json_number(report, "regions") * STOCK_REGION_BYTES,
			    stats.store_file_bytes - KVP_DISK_HEAD_BYTES);
	ck_assert_double_eq(kvp_json_number(report, "blocks"), stats.store_blocks);
	ck_assert_double_eq(kvp_json_number(report, "bytes"), stats.store_block_bytes);
	for (int i = 0; i < STOCK_SPACES; i++) {
		const json_t *space = namespace_named(report, stock->ids[i]);

		ck_assert_double_eq(kvp_json_number(space, "blocks"), ((int[]){ 99, 100, 1 })[i]);
		ck_assert_double_eq(kvp_json_number(space, "bytes"), bytes[i]);
	}
	json_decref(report);
	stock_destroy(stock);
}
END_TEST

START_TEST(test_a_store_in_use_is_shown_but_neither_checked_nor_purged)
{
	struct stock *stock = stock_filled();
	json_t *report;

	stock_open(stock, 0);
	stock_put(stock, STOCK_BLOCKS);
	require_ok(kvp_pager_flush(stock->pager));
	stock_run(stock, 0, "stat");
	assert_contains(stock->child.out, "in use; these figures are a snapshot");
	assert_contains(stock->child.out, stock->ids[1]);
	report = stock_report(stock, 0, "stat");
	ck_assert(json_is_true(json_object_get(report, "in_use")));
	ck_assert_double_eq(kvp_json_number(report, "blocks"), STOCK_BLOCKS + 1);
	json_decref(report);
	for (size_t i = 1; i < ARRAY_SIZE(commands); i++) {
		stock_run(stock, 1, commands[i]);
		assert_contains(stock->child.err, "is in use by another process");
	}
	stock_close(stock);
	ck_assert_uint_eq(stock_count(stock, NULL), STOCK_BLOCKS);
	stock_destroy(stock);
}
END_TEST

static void *close_soon(void *fd)
{
	usleep(20000);
	close(*(int *)fd);
	return NULL;
}

/* stat learns whether a store is in use by taking its lock for a moment. */
START_TEST(test_a_pager_that_starts_during_a_look_is_not_refused)
{
	struct stock *stock = stock_filled();
	int fd = open(stock->path, O_RDONLY);
	pthread_t thread;

	require(!flock(fd, LOCK_SH) && !pthread_create(&thread, NULL, close_soon, &fd));
	stock_open(stock, 0);
	require(!pthread_join(thread, NULL));
	stock_destroy(stock);
}
END_TEST

/* It holds keys 0 to 119 in 4 namespaces, less key 4 and all but one of the last namespace's. */
START_TEST(test_a_store_of_version_1_is_counted_checked_and_purged)
{
	struct stock *stock = stock_create("");
	char command[128];
	json_t *report, *spaces;

	require(!setenv("COPY", stock->path, 1));
	require(!system("gzip -dc tests/store/fixtures/v1.store.gz >\"$COPY\""));
	report = stock_report(stock, 0, "stat");
	spaces = json_object_get(report, "namespaces");
	ck_assert_double_eq(kvp_json_number(report, "version"), 1);
	ck_assert_double_eq(kvp_json_number(report, "size_bytes"), MIB);
	ck_assert_double_eq(kvp_json_number(report, "blocks"), 90);
	ck_assert_double_eq(kvp_json_number(json_array_get(spaces, 3), "blocks"), 1);
	ck_assert_uint_eq(stock_figure(stock, 0, "fsck", "checked_bytes"),
			  kvp_json_number(report, "bytes"));
	snprintf(command, sizeof(command), "purge --namespace %s",
		 kvp_json_text(json_array_get(spaces, 0), "id"));
	ck_assert_uint_eq(stock_figure(stock, 0, command, "blocks"), 29);
	stock_open(stock, 0);
	ck_assert_uint_eq(stock_stats(stock).store_blocks, 61);
	json_decref(report);
	stock_destroy(stock);
}
END_TEST

START_TEST(test_a_store_is_named_by_its_folder_or_its_file)
{
	struct stock *stock = stock_filled();
	char line[3 * sizeof(stock->path)], moved[sizeof(stock->path)];

	stock_run(stock, 0, "stat --disk");
	assert_contains(stock->child.out, "blocks      300\n");
	snprintf(moved, sizeof(moved), "%s/backup", stock->dir);
	require(!rename(stock->path, moved));
	snprintf(line, sizeof(line), "fsck %s", moved);
	kvp_child_run(&stock->child, 0, line);
	assert_contains(stock->child.out, "backup: clean; 300 intact blocks");
	require(!rename(moved, stock->path));

	stock_run(stock, 2, "purge --disk elsewhere");
	assert_contains(stock->child.err, "unexpected argument");
	kvp_child_run(&stock->child, 2, "purge");
	assert_contains(stock->child.err, "name the store's folder or file");
	kvp_child_run(&stock->child, 0, "purge --help");
	assert_contains(stock->child.out, "Usage: kvpager purge DIR");
	stock_destroy(stock);
}
END_TEST

START_TEST(test_a_missing_store_is_not_created)
{
	struct stock *stock = stock_create("");

	all_refuse(stock, "the folder has no kvpager.store");
	require(!rmdir(stock->dir));
	all_refuse(stock, "no such file or folder");
	require(!mkdir(stock->dir, 0777));
	stock_destroy(stock);
}
END_TEST

START_TEST(test_a_foreign_file_is_left_as_it_is)
{
	static const size_t lengths[] = { 10, 3 * KVP_DISK_HEAD_BYTES };
	struct stock *stock = stock_create("");
	char *data = test_alloc(lengths[1], 1);

	for (int i = 0; i < 4; i++) {
		struct stock_bytes before;

		unlink(stock->path);
		stock_write_file(stock, 0, memset(data, i / 2 * 'x', lengths[1]), lengths[i % 2]);
		before = stock_read_file(stock);
		all_refuse(stock, "is not a kvpager store");
		stock_require_unchanged(stock, before);
	}
	require(!unlink(stock->path) && !mkfifo(stock->path, 0600));
	all_refuse(stock, "or a regular file");
	require(!unlink(stock->path) && !symlink("elsewhere", stock->path));
	all_refuse(stock, "a symbolic link");
	free(data);
	stock_destroy(stock);
}
END_TEST

/* The places of the version and the checksum are the same in every version. */
START_TEST(test_a_later_format_is_left_as_it_is)
{
	struct stock *stock = stock_filled();
	struct stock_bytes file = stock_read_file(stock);
	uint64_t checksum;

	file.data[24] = KVP_DISK_VERSION + 1;
	checksum = htole64(kvp_checksum(file.data + 16, KVP_DISK_PAGE_BYTES - 16));
	memcpy(file.data + 8, &checksum, sizeof(checksum));
	stock_write_file(stock, 0, file.data, KVP_DISK_PAGE_BYTES);
	all_refuse(stock, "is from a later release: its format is version 2");
	stock_require_unchanged(stock, file);
	stock_destroy(stock);
}
END_TEST

START_TEST(test_an_empty_file_is_an_empty_store)
{
	struct stock *stock = stock_create("");

	stock_write_file(stock, 0, "", 0);
	for (int i = 0; i < 4; i++)
		ck_assert_uint_eq(stock_figure(stock, 0, commands[i], "blocks"), 0);
	stock_require_unchanged(stock, (struct stock_bytes){ test_alloc(1, 1), 0 });
	stock_destroy(stock);
}
END_TEST

START_TEST(test_permissions_allow_only_what_they_should)
{
	struct stock *stock = stock_filled();

	/* Root's commands would be let through. */
	if (!geteuid())
		require(!prctl(PR_CAPBSET_DROP, CAP_DAC_OVERRIDE) &&
			!prctl(PR_CAPBSET_DROP, CAP_DAC_READ_SEARCH));
	require(!chmod(stock->path, 0400));
	ck_assert_uint_eq(stock_figure(stock, 0, "stat", "blocks"), STOCK_BLOCKS);
	ck_assert_uint_eq(stock_figure(stock, 0, "fsck", "blocks"), STOCK_BLOCKS);
	stock_run(stock, 2, "purge");
	assert_contains(stock->child.err, "cannot write to");
	require(!chmod(stock->path, 0));
	all_refuse(stock, "Permission denied");
	stock_destroy(stock);
}
END_TEST

START_TEST(test_a_path_stays_text)
{
	struct stock *stock = stock_create("\x1b[2J\n%s\xff");
	json_t *report;

	stock_run(stock, 2, "stat");
	assert_contains(stock->child.err, "?[2J?%s\\xff");
	stock_open(stock, STOCK_BYTES);
	stock_close(stock);
	for (int i = 0; i < 4; i++) {
		stock_run(stock, 0, commands[i]);
		assert_contains(stock->child.out, "\\x1b[2J\\x0a%s\\xff/kvpager.store: ");
		report = stock_report(stock, 0, commands[i]);
		assert_contains(kvp_json_text(report, "path"), "\x1b[2J\n%s\\xff");
		json_decref(report);
	}
	stock_destroy(stock);
}
END_TEST

TCase *kvp_stat_case(void)
{
	TCase *tcase = tcase_create("stat");

	tcase_add_test(tcase, test_counts_are_those_of_the_opened_store);
	tcase_add_test(tcase, test_a_store_in_use_is_shown_but_neither_checked_nor_purged);
	tcase_add_test(tcase, test_a_pager_that_starts_during_a_look_is_not_refused);
	tcase_add_test(tcase, test_a_store_of_version_1_is_counted_checked_and_purged);
	tcase_add_test(tcase, test_a_store_is_named_by_its_folder_or_its_file);
	tcase_add_test(tcase, test_a_missing_store_is_not_created);
	tcase_add_test(tcase, test_a_foreign_file_is_left_as_it_is);
	tcase_add_test(tcase, test_a_later_format_is_left_as_it_is);
	tcase_add_test(tcase, test_an_empty_file_is_an_empty_store);
	tcase_add_test(tcase, test_permissions_allow_only_what_they_should);
	tcase_add_test(tcase, test_a_path_stays_text);
	return tcase;
}
