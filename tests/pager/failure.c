/* failure.c - running out of RAM or disk, and disks and backends that fail. */
#include <fcntl.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include "pager/seq.h"
#include "tests/support/deferred.h"
#include "tests/support/probe.h"
#include "tests/support/sandbox.h"

#define RAM_BYTES (512 * KIB)

/* In ever smaller steps, until not one token fits. Returns the last error. */
static int fill(struct shadow *shadow)
{
	int err = 0;

	for (uint32_t nr_tokens = 256; nr_tokens; nr_tokens /= 16)
		while (!(err = shadow_grow(shadow, nr_tokens)))
			;
	return err;
}

/* Everything can still be read, and preempting one sequence lets the other go on. */
static void require_recovery(struct rig *rig, struct shadow *full, struct shadow *victim)
{
	validate_pager(rig->pager);
	probe_all(full);
	probe_all(victim);
	shadow_free(victim);
	require_ok(probe_step(&full, 1, 33));
	probe_all(full);
	ck_assert_uint_le(rig_stats(rig).resident_peak_bytes, RAM_BYTES);
	shadow_free(full);
	rig_close(rig);
}

START_TEST(test_an_exhausted_budget_refuses_the_step_and_loses_nothing)
{
	struct rig *rig = rig_open(_i, RAM_BYTES, RIG_NO_DISK);
	struct shadow *victim = shadow_of_length(&rig->model, 100);
	struct shadow *full = shadow_create(&rig->model, 0);

	require_error(fill(full), -ENOMEM, "add a disk tier");
	ck_assert_uint_gt(rig_stats(rig).logical_bytes, RAM_BYTES * 2 / 3);
	ck_assert_uint_eq(rig_stats(rig).steps_refused, 3);
	require_recovery(rig, full, victim);
}
END_TEST

START_TEST(test_metadata_is_bound_by_the_budget_too)
{
	struct rig *rig = rig_open(_i, RAM_BYTES, 0);
	struct shadow *shadow = shadow_of_length(&rig->model, 1000);
	struct kvp_seq *child;
	int err;

	require_error(kvp_step_begin(shadow->seq, 1 << 29, NULL), -ENOMEM, "tables");
	while (!(err = kvp_seq_fork(shadow->seq, &child)))
		;
	require_error(err, -ENOMEM, "tables");
	ck_assert_uint_le(rig_stats(rig).resident_peak_bytes, RAM_BYTES);
	probe_all(shadow);
	shadow_free(shadow);
	rig_close(rig);
}
END_TEST

START_TEST(test_a_full_disk_tier_refuses_the_step_and_loses_nothing)
{
	struct rig *rig = rig_open(_i, RAM_BYTES, MIB);
	struct shadow *victim = shadow_of_length(&rig->model, 100);
	struct shadow *full = shadow_create(&rig->model, 0);

	require_error(fill(full), -ENOSPC, "limited to 1.0 MiB");
	ck_assert_uint_gt(rig_stats(rig).logical_bytes, MIB);
	ck_assert_uint_le(rig_stats(rig).swap_file_bytes, MIB);
	require_recovery(rig, full, victim);
}
END_TEST

START_TEST(test_a_full_file_system_refuses_the_step_and_loses_nothing)
{
	struct rig *rig = rig_open(_i, RAM_BYTES, 0);
	struct shadow *victim = shadow_of_length(&rig->model, 900);
	struct shadow *full = shadow_create(&rig->model, 0);

	sandbox_refuse(SYS_fallocate, ENOSPC);
	require_error(fill(full), -ENOSPC, "No space left on device");
	require_recovery(rig, full, victim);
}
END_TEST

START_TEST(test_a_file_size_limit_is_an_error_and_not_a_signal)
{
	struct rig *rig = rig_open(_i, RAM_BYTES, 0);
	struct shadow *victim = shadow_of_length(&rig->model, 100);
	struct shadow *full = shadow_create(&rig->model, 0);

	require(!setrlimit(RLIMIT_FSIZE, &(struct rlimit){ MIB, MIB }));
	require_error(fill(full), -ENOSPC, "file size limit");
	require_recovery(rig, full, victim);
}
END_TEST

START_TEST(test_failing_writes_lose_nothing_and_the_disk_may_recover)
{
	struct rig *rig = rig_open(_i, RAM_BYTES, 0);
	struct shadow *swapped = shadow_of_length(&rig->model, 1500);
	struct shadow *growing = shadow_create(&rig->model, 0);

	/* The file is grown beforehand, so that it is the writes that fail. */
	require_ok(shadow_begin(growing, 2000));
	shadow_abort(growing);
	settle_pager(rig->pager);
	sandbox_reopen(rig_swap_fd(rig), O_RDONLY);
	require_error(shadow_grow(growing, 1000), -ENOSPC, "takes no writes");
	require_error(fill(growing), -ENOSPC, "takes no writes");
	probe_all(swapped);
	probe_all(growing);
	ck_assert_uint_gt(rig_stats(rig).io_errors, 0);
	ck_assert_uint_gt(rig->nr_logged, 0);
	settle_pager(rig->pager);
	sandbox_reopen(rig_swap_fd(rig), O_RDWR);
	require_ok(shadow_grow(growing, 1000));
	require_recovery(rig, growing, swapped);
}
END_TEST

static void flip_byte_of_page(struct rig *rig, const struct shadow *shadow, uint32_t stream,
			      uint32_t index)
{
	uint64_t slot = shadow->seq->tables[stream].pages[index]->slot;

	sandbox_flip_byte(rig_swap_fd(rig), slot * rig->pager->swap->unit_bytes + 1234);
}

START_TEST(test_a_damaged_page_fails_only_the_sequence_that_reads_it)
{
	struct rig *rig = rig_open(_i, RAM_BYTES, 0);
	struct kvp_attend_call call = KVP_INIT(kvp_attend_call, .layer = 1);
	struct kvp_attend_item items[3];
	struct shadow *shadows[3];

	for (int i = 0; i < 3; i++) {
		shadows[i] = shadow_of_length(&rig->model, 600);
		items[i] = probe_item(shadows[i], 1, 1, false);
		require_ok(kvp_seq_advise(shadows[i]->seq, KVP_ADVICE_PAGEOUT));
	}
	flip_byte_of_page(rig, shadows[1], 3, 10);
	require_error(probe_attend(shadows[0], &call, items, 3), -EIO,
		      "320 to 351 of layer 1, head 1 is damaged");
	require(!items[0].status && items[1].status == -EIO && !items[2].status);
	probe_check(shadows[0], &call, &items[0]);
	probe_check(shadows[2], &call, &items[2]);
	ck_assert_uint_gt(rig_stats(rig).checksum_errors, 0);

	/* It stays an error, by whichever way it is read, until it is cut off. */
	require_error(shadow_check_read(shadows[1], 1, 300, 30), -EIO, "damaged");
	require_error(probe_step(&shadows[1], 1, 1), -EIO, "damaged");
	require_ok(shadow_truncate(shadows[1], 330));
	require_error(shadow_grow(shadows[1], 1), -EIO, "damaged");
	require_ok(shadow_truncate(shadows[1], 320));
	require_ok(probe_step(shadows, 3, 1));
	for (int i = 0; i < 3; i++) {
		probe_all(shadows[i]);
		probe_free(&items[i]);
		shadow_free(shadows[i]);
	}
	rig_close(rig);
}
END_TEST

START_TEST(test_a_damaged_page_is_not_hidden_by_prefetch_pin_map_or_fork)
{
	struct rig *rig = rig_open(_i, 2 * MIB, 0);
	struct shadow *shadow = shadow_of_length(&rig->model, 70), *child;
	const struct kvp_mapping *mapping;

	require_ok(kvp_seq_advise(shadow->seq, KVP_ADVICE_PAGEOUT));
	flip_byte_of_page(rig, shadow, 0, 2);
	require_ok(kvp_seq_advise(shadow->seq, KVP_ADVICE_WILLNEED));
	settle_pager(rig->pager);
	require_ok(shadow_fork(shadow, &child));
	require_error(kvp_seq_pin(shadow->seq), -EIO, "damaged");
	require_error(kvp_seq_map(shadow->seq, 0, &mapping), -EIO, "damaged");
	ck_assert_uint_eq(rig_stats(rig).pinned_bytes, 0);

	require_ok(shadow_begin(child, 1));
	require_error(shadow_append(child, 0, 1), -EIO, "damaged");
	require_error(shadow_commit(child), -EINVAL, "abort the step");
	require_error(probe_layer(&child, 1, 1, 1), -EINVAL, "abort the step");
	shadow_free(child);
	shadow_free(shadow);
	rig_close(rig);
}
END_TEST

START_TEST(test_a_read_that_failed_is_tried_again)
{
	struct rig *rig = rig_open(_i, RAM_BYTES, 0);
	struct shadow *shadow = shadow_of_length(&rig->model, 1500);

	require_ok(kvp_seq_advise(shadow->seq, KVP_ADVICE_PAGEOUT));
	sandbox_reopen(rig_swap_fd(rig), O_WRONLY);
	require_error(probe_layer(&shadow, 1, 0, 1), -EIO, "could not be read: Bad file");
	settle_pager(rig->pager);
	sandbox_reopen(rig_swap_fd(rig), O_RDWR);
	probe_all(shadow);
	shadow_free(shadow);
	rig_close(rig);
}
END_TEST

START_TEST(test_each_backend_failure_in_turn_is_an_error_that_loses_nothing)
{
	unsigned int nr_failed = 0;

	for (unsigned int nth = 1 + _i, has_failed = true; has_failed; nth += 3) {
		struct rig *rig = rig_open(RIG_DEFERRED, 256 * KIB, 0);
		struct shadow *parent = shadow_of_length(&rig->model, 150), *child;

		require_ok(shadow_fork(parent, &child));
		deferred_fail_nth(rig->pager->backend, nth);
		nr_failed += probe_step(&child, 1, 12) != 0;
		has_failed = deferred_stop_failing(rig->pager->backend);
		settle_pager(rig->pager);
		probe_all(parent);
		probe_all(child);
		shadow_free(parent);
		shadow_free(child);
		rig_close(rig);
	}
	/* The step queues at least 20 pieces of work. How many swap adds depends on timing. */
	ck_assert_uint_gt(nr_failed, 2);
}
END_TEST

START_TEST(test_fork_and_truncation_go_on_with_every_frame_taken)
{
	struct rig *rig = rig_open(_i, RAM_BYTES, 0);
	struct shadow *shadows[12];
	size_t nr_shadows = rig_scaled(rig, ARRAY_SIZE(shadows), 4);

	/* Or it might keep frames free throughout. */
	rig_stop_background(rig);
	shadows[0] = shadow_of_length(&rig->model, 1001);

	/* Each fork's tables must come out of frames, and each then copies shared, swapped pages.
	 */
	for (size_t i = 1; i < nr_shadows; i++) {
		require_ok(shadow_fork(shadows[i - 1], &shadows[i]));
		require_ok(shadow_truncate(shadows[i], shadows[i]->nr_tokens - 41));
		require_ok(probe_step(&shadows[i], 1, 2));
		validate_pager(rig->pager);
	}
	ck_assert_uint_gt(rig_stats(rig).direct_reclaims, 0);
	for (size_t i = 0; i < nr_shadows; i++) {
		probe_all(shadows[i]);
		shadow_free(shadows[i]);
	}
	rig_close(rig);
}
END_TEST

START_TEST(test_truncation_works_when_nothing_else_fits)
{
	struct rig *rig = rig_open(_i, RAM_BYTES, RIG_NO_DISK);
	struct shadow *shadow = shadow_create(&rig->model, 0), *child;

	require_error(fill(shadow), -ENOMEM, "budget");
	require_ok(shadow_truncate(shadow, shadow->nr_tokens - 75));
	require_ok(shadow_fork(shadow, &child));
	require_ok(probe_step(&child, 1, 1));
	probe_all(shadow);
	shadow_free(shadow);
	shadow_free(child);
	rig_close(rig);
}
END_TEST

START_TEST(test_a_forked_process_is_refused_and_harms_nothing)
{
	struct rig *rig = rig_open(_i, RAM_BYTES, 0);
	struct shadow *shadow = shadow_of_length(&rig->model, 1500);
	pid_t child = fork();
	int status;

	if (!child) {
		int err = kvp_step_begin(shadow->seq, 1, NULL);

		kvp_seq_free(shadow->seq);
		kvp_pager_close(rig->pager);
		_exit(err != -ECHILD);
	}
	require(waitpid(child, &status, 0) == child && status == 0);
	probe_all(shadow);
	shadow_free(shadow);
	rig_close(rig);
}
END_TEST

START_TEST(test_an_unreadable_page_does_not_fail_its_neighbours_on_disk)
{
	struct rig *rig = rig_open(_i, 16 * MIB, 0);
	struct rig_model model = rig_default_model();
	struct shadow *shadows[2];

	model.nr_layers = 1;
	rig_add_model(rig, &model);
	for (int i = 0; i < 2; i++) {
		shadows[i] = shadow_of_length(&model, 128);
		require_ok(kvp_seq_advise(shadows[i]->seq, KVP_ADVICE_PAGEOUT));
	}
	require(!ftruncate(rig_swap_fd(rig), 15 * RIG_PAGE_BYTES));
	require_error(probe_layer(shadows, 2, 0, 1), -EIO, "96 to 127 of layer 0, head 1");
	ck_assert_uint_eq(shadow_stats(shadows[0]).resident_bytes, 8 * RIG_PAGE_BYTES);
	shadow_free(shadows[0]);
	shadow_free(shadows[1]);
	rig_close(rig);
}
END_TEST

START_TEST(test_a_failed_prefetch_is_not_held_against_later_uses)
{
	struct rig *rig = rig_open(_i, 2 * MIB, 0);
	struct shadow *parent = shadow_of_length(&rig->model, 70), *child;

	require_ok(kvp_seq_advise(parent->seq, KVP_ADVICE_PAGEOUT));
	flip_byte_of_page(rig, parent, 0, 1);
	require_ok(kvp_seq_advise(parent->seq, KVP_ADVICE_WILLNEED));
	settle_pager(rig->pager);
	ck_assert_uint_eq(rig_stats(rig).checksum_errors, 1);
	flip_byte_of_page(rig, parent, 0, 1);
	require_ok(shadow_fork(parent, &child));
	probe_all(child);
	shadow_free(parent);
	shadow_free(child);
	rig_close(rig);
}
END_TEST

START_TEST(test_swap_that_is_full_of_small_holes_grows_for_large_pages)
{
	struct rig *rig = rig_open(_i, MIB, 0);
	struct shadow *shadows[2] = { shadow_create(&rig->model, 0),
				      shadow_create(&rig->model, 0) };
	struct rig_model large = rig_default_model();

	for (int step = 0; step < 2 * 60; step++) {
		require_ok(shadow_grow(shadows[step % 2], 32));
		require_ok(kvp_seq_advise(shadows[step % 2]->seq, KVP_ADVICE_PAGEOUT));
	}
	shadow_free(shadows[1]);
	large.dtype = KVP_F32;
	large.page_tokens = 160;
	large.nr_layers = 1;
	rig_add_model(rig, &large);
	shadows[1] = shadow_of_length(&large, 4000);
	for (int i = 0; i < 2; i++) {
		probe_all(shadows[i]);
		shadow_free(shadows[i]);
	}
	rig_close(rig);
}
END_TEST

Suite *kvp_failure_suite(void)
{
	Suite *suite = suite_create("failure");
	TCase *tcase = rig_case(suite, "failure", NULL);

	rig_add_test(tcase, test_an_exhausted_budget_refuses_the_step_and_loses_nothing);
	rig_add_test(tcase, test_metadata_is_bound_by_the_budget_too);
	rig_add_test(tcase, test_a_full_disk_tier_refuses_the_step_and_loses_nothing);
	rig_add_test(tcase, test_a_full_file_system_refuses_the_step_and_loses_nothing);
	rig_add_test(tcase, test_a_file_size_limit_is_an_error_and_not_a_signal);
	rig_add_test(tcase, test_failing_writes_lose_nothing_and_the_disk_may_recover);
	rig_add_test(tcase, test_a_damaged_page_fails_only_the_sequence_that_reads_it);
	rig_add_test(tcase, test_a_damaged_page_is_not_hidden_by_prefetch_pin_map_or_fork);
	rig_add_test(tcase, test_a_read_that_failed_is_tried_again);
	tcase_add_loop_test(tcase, test_each_backend_failure_in_turn_is_an_error_that_loses_nothing,
			    0, 3);
	rig_add_test(tcase, test_fork_and_truncation_go_on_with_every_frame_taken);
	rig_add_test(tcase, test_truncation_works_when_nothing_else_fits);
	rig_add_test(tcase, test_a_forked_process_is_refused_and_harms_nothing);
	rig_add_test(tcase, test_an_unreadable_page_does_not_fail_its_neighbours_on_disk);
	rig_add_test(tcase, test_a_failed_prefetch_is_not_held_against_later_uses);
	rig_add_test(tcase, test_swap_that_is_full_of_small_holes_grows_for_large_pages);
	return suite;
}
