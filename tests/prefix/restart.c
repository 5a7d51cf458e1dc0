/* restart.c - prefixes in the store, from one pager to the next. */
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include "kernels/page.h"
#include "tests/prefix/cases.h"
#include "tests/support/sandbox.h"

#define RAM_BYTES (4 * MIB)
#define DISK_BYTES (32 * MIB)

static void store_prompt(enum rig_kind kind, const int32_t *prompt, uint32_t nr_tokens)
{
	struct rig *rig = rig_open(kind, RAM_BYTES, DISK_BYTES);

	prefix_request(rig, prefix_space(rig, "weights"), prompt, nr_tokens);
	rig_close(rig);
}

static uint32_t restored_tokens(const int32_t *prompt, uint32_t nr_tokens)
{
	struct rig *rig = rig_open(RIG_CPU, RAM_BYTES, DISK_BYTES);
	uint32_t nr_matched = prefix_peek(rig, prefix_space(rig, "weights"), prompt, nr_tokens);

	rig_close(rig);
	return nr_matched;
}

START_TEST(test_a_new_pager_reads_a_prefix_once_and_then_shares_it)
{
	int32_t *prompt = prefix_prompt(0, 300);
	struct kvp_namespace *space;
	struct rig *rig;

	prefix_use_folder();
	store_prompt(_i, prompt, 260);
	rig = rig_open(_i, RAM_BYTES, DISK_BYTES);
	space = prefix_space(rig, "weights");
	ck_assert_uint_eq(prefix_peek(rig, space, prompt, 100), 96);
	ck_assert_uint_eq(prefix_peek(rig, space, prompt, 128), 127);
	ck_assert_uint_eq(prefix_request(rig, space, prompt, 300), 256);
	require_ok(kvp_pager_flush(rig->pager));
	ck_assert_uint_eq(rig_stats(rig).blocks_hit_memory, 6);
	ck_assert_uint_eq(rig_stats(rig).blocks_hit_store, 9);
	ck_assert_uint_eq(rig_stats(rig).store_put_bytes, BLOCK_BYTES);
	rig_close(rig);
	free(prompt);
}
END_TEST

START_TEST(test_a_store_serves_any_backend_and_odd_shapes)
{
	int32_t *prompt = prefix_prompt(0, 100);

	prefix_use_folder();
	for (uint32_t round = 0; round < 2; round++) {
		struct rig *rig = rig_open(round ? RIG_CPU : RIG_DEFERRED, RAM_BYTES, DISK_BYTES);
		struct rig_model model = rig_default_model();
		struct shadow *shadow;

		model.dtype = KVP_F32;
		model.page_tokens = 16;
		model.layers[0].key_dim = 23;
		model.layers[1].value_dim = 7;
		model.layers[3].shares_back = 1;
		rig_add_model(rig, &model);
		shadow = prefix_shadow(&model, prefix_space(rig, "weights"), NULL, prompt);
		ck_assert_uint_eq(prefix_serve(shadow, 100), round * 96);
		probe_all(shadow);
		shadow_free(shadow);
		rig_close(rig);
	}
	free(prompt);
}
END_TEST

START_TEST(test_a_flushed_prefix_survives_kill_9)
{
	int32_t *prompt = prefix_prompt(0, 2049);
	int status;
	pid_t child;

	prefix_use_folder();
	child = fork();
	if (!child) {
		struct rig *rig = rig_open(RIG_CPU, RAM_BYTES, DISK_BYTES);
		struct shadow *shadow =
			prefix_shadow(&rig->model, prefix_space(rig, "weights"), NULL, prompt);

		prefix_serve(shadow, 1024);
		require_ok(kvp_pager_flush(rig->pager));
		require_ok(shadow_grow(shadow, 1024));
		prefix_publish(shadow);
		raise(SIGKILL);
	}
	ck_assert(waitpid(child, &status, 0) == child && WIFSIGNALED(status));
	ck_assert_uint_ge(restored_tokens(prompt, 2049), 1024);
	free(prompt);
}
END_TEST

/* The first row of a block's keys begins it. */
static uint64_t offset_of_block(int fd, const int32_t *prompt, uint32_t index)
{
	struct rig_model model = rig_default_model();
	struct shadow script = { .model = &model, .ids = (int32_t *)prompt };
	float *row = shadow_rows(&script, 0, 0, false, index * BLOCK_TOKENS, 1);
	uint16_t wanted[32], found[32];
	uint64_t offset = 0;

	kvp_convert(wanted, KVP_FORMAT_F16, row, KVP_FORMAT_F32, ARRAY_SIZE(wanted));
	free(row);
	for (;; offset += 4 * KIB) {
		require(pread(fd, found, sizeof(found), (off_t)offset) == sizeof(found));
		if (!memcmp(found, wanted, sizeof(found)))
			return offset;
	}
}

START_TEST(test_a_damaged_block_ends_the_match_and_is_written_again)
{
	int32_t *prompt = prefix_prompt(0, 321);
	struct rig *rig;
	int fd;

	prefix_use_folder();
	store_prompt(RIG_CPU, prompt, 320);
	fd = open(prefix_store_path(), O_RDWR);
	sandbox_flip_byte(fd, offset_of_block(fd, prompt, 4) + BLOCK_BYTES - 1);
	close(fd);
	rig = rig_open(RIG_CPU, RAM_BYTES, DISK_BYTES);
	ck_assert_uint_eq(prefix_request(rig, prefix_space(rig, "weights"), prompt, 321), 128);
	ck_assert_uint_eq(rig_stats(rig).store_checksum_errors, 1);
	rig_close(rig);
	ck_assert_uint_eq(restored_tokens(prompt, 321), 320);
	free(prompt);
}
END_TEST

START_TEST(test_a_damaged_swap_page_is_not_handed_to_later_sequences)
{
	struct rig *rig = (prefix_use_folder(), rig_open(RIG_CPU, RAM_BYTES, DISK_BYTES));
	struct kvp_namespace *space = prefix_space(rig, "weights");
	int32_t *prompt = prefix_prompt(0, 129);
	struct shadow *shadow = prefix_shadow(&rig->model, space, NULL, prompt);

	prefix_serve(shadow, 128);
	require_ok(kvp_pager_flush(rig->pager));
	require_ok(kvp_seq_advise(shadow->seq, KVP_ADVICE_PAGEOUT));
	sandbox_flip_byte(rig_swap_fd(rig), 0);
	require_error(shadow_check_read(shadow, 0, 0, 128), -EIO, "damaged");
	ck_assert_uint_eq(prefix_peek(rig, space, prompt, 129), 128);
	ck_assert_uint_eq(rig_stats(rig).blocks_hit_store, 1);
	shadow_free(shadow);
	free(prompt);
	rig_close(rig);
}
END_TEST

/* The reader has only a part of the block, or else publishes it again. */
START_TEST(test_a_damaged_swap_page_does_not_come_back)
{
	struct rig *rig = (prefix_use_folder(), rig_open(RIG_CPU, RAM_BYTES, DISK_BYTES));
	struct kvp_namespace *space = prefix_space(rig, "weights");
	int32_t *prompt = prefix_prompt(0, 32);
	struct shadow *owner = prefix_shadow(&rig->model, space, NULL, prompt);
	struct shadow *other = prefix_shadow(&rig->model, space, NULL, prompt);
	struct shadow *reader = _i ? owner : other;

	prefix_serve(owner, 32);
	require_ok(kvp_pager_flush(rig->pager));
	require_ok(kvp_seq_advise(owner->seq, KVP_ADVICE_PAGEOUT));
	sandbox_flip_byte(rig_swap_fd(rig), 0);
	ck_assert_uint_eq(prefix_match(other, 32), 31);
	require_error(shadow_check_read(reader, 0, 0, 31), -EIO, "damaged");
	require_ok(kvp_seq_publish(reader->seq, UINT32_MAX, KVP_REUSE_LIKELY, NULL));
	ck_assert_uint_eq(prefix_peek(rig, space, prompt, 32), 31);
	shadow_free(other);
	shadow_free(owner);
	free(prompt);
	rig_close(rig);
}
END_TEST

START_TEST(test_nothing_of_the_old_weights_outlives_an_invalidation)
{
	struct rig *rig = (prefix_use_folder(), rig_open(_i, RAM_BYTES, DISK_BYTES));
	struct kvp_namespace *space = prefix_space(rig, "weights");
	struct kvp_namespace *other = prefix_space(rig, "other weights");
	int32_t *prompt = prefix_prompt(0, 1025), *later = prefix_prompt(1, 65);
	struct shadow *old = prefix_shadow(&rig->model, space, NULL, prompt);
	struct shadow *waiting = prefix_shadow(&rig->model, space, NULL, later);

	prefix_request(rig, other, prompt, 64);
	require_ok(shadow_grow(old, 992));
	/* These are still being written. */
	prefix_publish(old);
	require_ok(kvp_namespace_invalidate(space));
	require_ok(shadow_grow(old, 32));
	ck_assert_uint_eq(prefix_publish(old), 0);
	probe_all(old);
	ck_assert_uint_eq(prefix_peek(rig, space, prompt, 1025), 0);
	ck_assert_uint_eq(prefix_peek(rig, other, prompt, 1025), 64);
	require_ok(shadow_grow(waiting, 64));
	ck_assert_uint_eq(prefix_publish(waiting), 64);
	shadow_free(old);
	shadow_free(waiting);
	rig_close(rig);
	ck_assert_uint_eq(restored_tokens(prompt, 1025), 0);
	ck_assert_uint_eq(restored_tokens(later, 65), 64);
	free(prompt);
	free(later);
}
END_TEST

START_TEST(test_a_store_has_one_pager_at_a_time_and_can_change_hands)
{
	struct rig *first = (prefix_use_folder(), rig_open(RIG_CPU, RAM_BYTES, DISK_BYTES));
	struct rig *second = rig_open(RIG_CPU, RAM_BYTES, DISK_BYTES);
	int32_t *prompt = prefix_prompt(0, 129);
	struct kvp_namespace *space;
	struct shadow *shadow;

	/* Without a namespace, the folder is only for swap. */
	ck_assert_int_ne(access(prefix_store_path(), F_OK), 0);
	space = prefix_space(first, "weights");
	shadow = prefix_shadow(&first->model, space, NULL, prompt);
	prefix_serve(shadow, 64);
	require_error(kvp_pager_open_store(second->pager), -EBUSY, "kvpager.store");
	require_ok(kvp_pager_close_store(first->pager));
	ck_assert_uint_eq(prefix_peek(second, prefix_space(second, "weights"), prompt, 129), 64);
	require_ok(shadow_grow(shadow, 64));
	prefix_publish(shadow);
	rig_close(second);

	require_ok(kvp_pager_open_store(first->pager));
	ck_assert_uint_eq(prefix_publish(shadow), 128);
	shadow_free(shadow);
	rig_close(first);
	ck_assert_uint_eq(restored_tokens(prompt, 129), 128);
	free(prompt);
}
END_TEST

START_TEST(test_swap_and_the_store_stay_within_the_disk_size_across_restarts)
{
	prefix_use_folder();
	for (uint32_t round = 0; round < 2; round++) {
		struct rig *rig = rig_open(RIG_CPU, MIB, 4 * MIB);
		struct kvp_namespace *space = prefix_space(rig, "weights");
		struct shadow *filler = shadow_create(&rig->model, 0);
		struct stat file;
		int err;

		for (uint32_t i = 0; i < 12; i++) {
			int32_t *prompt = prefix_prompt(12 * round + i, 256);

			prefix_request(rig, space, prompt, 256);
			free(prompt);
		}
		while (!(err = shadow_grow(filler, 64)))
			;
		require_error(err, -ENOSPC, "limited to 2");
		require(!stat(prefix_store_path(), &file));
		ck_assert_uint_gt(rig_stats(rig).store_evictions, 0);
		ck_assert_uint_le(file.st_size + rig_stats(rig).swap_file_bytes, 4 * MIB);
		shadow_free(filler);
		rig_close(rig);
	}
}
END_TEST

START_TEST(test_a_store_that_was_handed_over_keeps_its_part_of_the_disk_size)
{
	struct rig *first, *second;
	struct shadow *filler;

	prefix_use_folder();
	first = rig_open(RIG_CPU, MIB, 4 * MIB);
	second = rig_open(RIG_CPU, MIB, 4 * MIB);
	filler = shadow_create(&first->model, 0);
	require_ok(kvp_pager_open_store(first->pager));
	require_ok(kvp_pager_close_store(first->pager));
	require_error(shadow_begin(filler, 3 * MIB / RIG_TOKEN_BYTES), -ENOSPC, "limited to 2");
	require_ok(kvp_pager_open_store(second->pager));
	ck_assert_int_eq(kvp_pager_open_store(first->pager), -EBUSY);
	require_error(shadow_begin(filler, 3 * MIB / RIG_TOKEN_BYTES), -ENOSPC, "limited to 2");
	shadow_free(filler);
	rig_close(first);
	rig_close(second);
}
END_TEST

START_TEST(test_impossible_stores_are_refused_with_their_cause)
{
	struct kvp_config config = KVP_INIT(kvp_config, .store_bytes = 8 * MIB);
	struct kvp_pager *pager;

	prefix_use_folder();
	require_error(kvp_pager_open(&config, &pager), -EINVAL, "without a disk folder");
	config.disk_dir = test_dir();
	config.disk_bytes = MIB;
	require_error(kvp_pager_open(&config, &pager), -EINVAL, "does not fit");
	config.store_bytes = KIB;
	require_error(kvp_pager_open(&config, &pager), -EINVAL, "least size");
	config.store_bytes = 0;
	config.replacement = "fifo";
	require_error(kvp_pager_open(&config, &pager), -EINVAL, "lru");
	config.replacement = "lru";
	require_ok(kvp_pager_open(&config, &pager));
	require_error(kvp_pager_open_store(pager), -ENOSPC, "the store needs");
	kvp_pager_close(pager);
}
END_TEST

void add_restart_tests(Suite *suite)
{
	TCase *tcase = rig_case(suite, "restart", prefix_teardown);

	rig_add_test(tcase, test_a_new_pager_reads_a_prefix_once_and_then_shares_it);
	tcase_add_test(tcase, test_a_store_serves_any_backend_and_odd_shapes);
	tcase_add_test(tcase, test_a_flushed_prefix_survives_kill_9);
	tcase_add_test(tcase, test_a_damaged_block_ends_the_match_and_is_written_again);
	tcase_add_test(tcase, test_a_damaged_swap_page_is_not_handed_to_later_sequences);
	tcase_add_loop_test(tcase, test_a_damaged_swap_page_does_not_come_back, 0, 2);
	tcase_add_loop_test(tcase, test_nothing_of_the_old_weights_outlives_an_invalidation, 0,
			    NR_RIG_KINDS);
	tcase_add_test(tcase, test_a_store_has_one_pager_at_a_time_and_can_change_hands);
	tcase_add_test(tcase, test_swap_and_the_store_stay_within_the_disk_size_across_restarts);
	tcase_add_test(tcase, test_a_store_that_was_handed_over_keeps_its_part_of_the_disk_size);
	tcase_add_test(tcase, test_impossible_stores_are_refused_with_their_cause);
}
