/* reclaim.c - which pages go to disk and when, and how the budget moves. */
#include <unistd.h>

#include "pager/pager.h"
#include "tests/blocks/stall.h"
#include "tests/pager/pauses.h"
#include "tests/support/probe.h"

static uint64_t resident_bytes(const struct shadow *shadow)
{
	return shadow_stats(shadow).resident_bytes;
}

static void decode(struct rig *rig, struct shadow *shadow, int nr_steps)
{
	for (int step = 0; step < nr_steps; step++) {
		require_ok(probe_step(&shadow, 1, 1));
		settle_pager(rig->pager);
	}
}

START_TEST(test_what_fits_in_ram_never_touches_the_disk)
{
	struct rig *rig = rig_open(_i, 4 * MIB, 0);
	struct shadow *shadow = shadow_of_length(&rig->model, 2000);

	decode(rig, shadow, 2);
	ck_assert_uint_eq(rig_stats(rig).swap_file_bytes + rig_stats(rig).pages_spilled, 0);
	shadow_free(shadow);
	rig_close(rig);
}
END_TEST

START_TEST(test_idle_sequences_go_first_and_come_back_when_they_run)
{
	struct rig *rig = rig_open(_i, 4 * MIB, 0);
	struct shadow *first = shadow_of_length(&rig->model, 2000);
	struct shadow *second = shadow_of_length(&rig->model, 2000);

	settle_pager(rig->pager);
	ck_assert_uint_eq(resident_bytes(second), shadow_stats(second).page_bytes);
	ck_assert_uint_lt(resident_bytes(first), shadow_stats(first).page_bytes);
	decode(rig, first, 4);
	ck_assert_uint_eq(resident_bytes(first), shadow_stats(first).page_bytes);
	ck_assert_uint_lt(resident_bytes(second), shadow_stats(second).page_bytes);
	shadow_free(first);
	shadow_free(second);
	rig_close(rig);
}
END_TEST

/* Under LRU each round would read everything; here, only what RAM has no room for. */
static void require_no_thrashing(enum rig_kind kind, uint32_t nr_shadows)
{
	const uint64_t ram_bytes = 4 * MIB, nr_rounds = 3;
	struct rig *rig = rig_open(kind, ram_bytes, 0);
	struct kvp_stats before = { 0 }, after;
	struct shadow *shadows[3];

	for (uint32_t i = 0; i < nr_shadows; i++)
		shadows[i] = shadow_of_length(&rig->model, 6144 / nr_shadows + 1);
	for (uint64_t round = 0; round < 2 + nr_rounds; round++) {
		if (round == 2)
			before = rig_stats(rig);
		for (uint32_t i = 0; i < nr_shadows; i++)
			decode(rig, shadows[i], 1);
	}
	after = rig_stats(rig);
	after.disk_read_bytes -= before.disk_read_bytes;
	after.pages_faulted -= before.pages_faulted;
	ck_assert_uint_gt(after.disk_read_bytes / nr_rounds, after.logical_bytes - ram_bytes);
	ck_assert_uint_lt(after.disk_read_bytes / nr_rounds, after.logical_bytes - ram_bytes / 2);
	ck_assert_uint_eq(after.pages_spilled, before.pages_spilled);
	ck_assert_uint_gt(after.pages_read_ahead - before.pages_read_ahead,
			  after.pages_faulted * 9 / 10);
	ck_assert_uint_gt(after.pages_faulted, 4 * (after.disk_reads - before.disk_reads));
	for (uint32_t i = 0; i < nr_shadows; i++)
		shadow_free(shadows[i]);
	rig_close(rig);
}

START_TEST(test_one_sequence_larger_than_ram_streams_without_thrashing)
{
	require_no_thrashing(_i, 1);
}
END_TEST

START_TEST(test_sequences_that_take_turns_do_not_thrash)
{
	require_no_thrashing(_i, 3);
}
END_TEST

START_TEST(test_background_reclaim_keeps_room_so_that_steps_need_not)
{
	struct rig *rig = rig_open(_i, 4 * MIB, 0);
	struct shadow *shadow = shadow_create(&rig->model, 0);
	struct kvp_stats stats;

	for (int step = 0; step < 150; step++) {
		require_ok(shadow_grow(shadow, 32));
		settle_pager(rig->pager);
	}
	stats = rig_stats(rig);
	ck_assert_uint_gt(stats.background_reclaims, 3);
	ck_assert_uint_eq(stats.direct_reclaims, 0);
	/* One step of more than RAM cannot wait for it. */
	require_ok(shadow_grow(shadow, 5000));
	ck_assert_uint_le(rig_stats(rig).resident_peak_bytes, 4 * MIB);
	shadow_free(shadow);
	rig_close(rig);
}
END_TEST

START_TEST(test_a_clean_page_is_written_once)
{
	struct rig *rig = rig_open(_i, 4 * MIB, 0);
	struct shadow *shadow = shadow_of_length(&rig->model, 640);

	for (int round = 0; round < 3; round++) {
		require_ok(kvp_seq_advise(shadow->seq, KVP_ADVICE_PAGEOUT));
		ck_assert_uint_eq(resident_bytes(shadow), 0);
		probe_all(shadow);
	}
	ck_assert_uint_eq(rig_stats(rig).pages_spilled, 160);
	ck_assert_uint_eq(rig_stats(rig).pages_dropped, 2 * 160);
	ck_assert_uint_eq(rig_stats(rig).pages_faulted, 3 * 160);
	shadow_free(shadow);
	rig_close(rig);
}
END_TEST

START_TEST(test_advice_moves_sequences_ahead_of_their_use)
{
	struct rig *rig = rig_open(_i, 4 * MIB, 0);
	struct shadow *waking = shadow_of_length(&rig->model, 1024), *older, *cold;
	uint64_t nr_faulted;

	require_ok(kvp_seq_advise(waking->seq, KVP_ADVICE_PAGEOUT));
	older = shadow_of_length(&rig->model, 1024);
	cold = shadow_of_length(&rig->model, 1500);
	require_ok(kvp_seq_advise(cold->seq, KVP_ADVICE_COLD));
	require_ok(kvp_seq_advise(waking->seq, KVP_ADVICE_WILLNEED));
	settle_pager(rig->pager);
	ck_assert_uint_eq(resident_bytes(waking), MIB);
	ck_assert_uint_eq(resident_bytes(older), MIB);
	ck_assert_uint_lt(resident_bytes(cold), shadow_stats(cold).page_bytes);
	nr_faulted = rig_stats(rig).pages_faulted;
	probe_all(waking);
	ck_assert_uint_eq(rig_stats(rig).pages_faulted, nr_faulted);
	shadow_free(waking);
	shadow_free(older);
	shadow_free(cold);
	rig_close(rig);
}
END_TEST

START_TEST(test_pages_behind_a_window_go_before_those_in_use)
{
	struct rig *rig = rig_open(_i, 2 * MIB, 0);
	struct rig_model model = rig_default_model();
	struct shadow *shadow;

	model.layers[1].window = model.layers[2].window = model.layers[3].window = 40;
	rig_add_model(rig, &model);
	shadow = shadow_of_length(&model, 3000);
	decode(rig, shadow, 2);
	ck_assert_uint_gt(rig_stats(rig).pages_spilled, 0);
	ck_assert_uint_eq(rig_stats(rig).pages_faulted, 0);
	/* They were moved, not lost. */
	probe_all(shadow);
	shadow_free(shadow);
	rig_close(rig);
}
END_TEST

START_TEST(test_the_budget_shrinks_and_grows_under_a_running_sequence)
{
	static const uint64_t budgets[] = { 3 * MIB, 300 * KIB, MIB, 64 * MIB };
	struct rig *rig = rig_open(_i, 64 * MIB, 0);
	struct shadow *shadow = shadow_of_length(&rig->model, 3000);

	for (size_t i = 0; i < ARRAY_SIZE(budgets); i++) {
		require_ok(rig_set_budget(rig, budgets[i]));
		ck_assert_uint_le(rig_stats(rig).resident_bytes, budgets[i]);
		decode(rig, shadow, 1);
		validate_pager(rig->pager);
		ck_assert_uint_ge(resident_bytes(shadow), kvp_min(budgets[i] / 8, 3000 * KIB));
	}
	shadow_free(shadow);
	rig_close(rig);
}
END_TEST

START_TEST(test_without_a_disk_shrinking_compacts_or_is_refused)
{
	struct rig *rig = rig_open(_i, 8 * MIB, RIG_NO_DISK);
	struct shadow *shadows[4];

	for (int i = 0; i < 4; i++)
		shadows[i] = shadow_create(&rig->model, 0);
	/* Interleaved, so that no arena empties by itself. */
	for (int step = 0; step < 4 * 40; step++)
		require_ok(shadow_grow(shadows[step % 4], 32));
	require_error(rig_set_budget(rig, 2 * MIB), -ENOMEM, "short of holding");
	ck_assert_uint_eq(rig_stats(rig).budget_bytes, 8 * MIB);
	for (int i = 1; i < 4; i++)
		shadow_free(shadows[i]);
	require_ok(rig_set_budget(rig, 2 * MIB));
	ck_assert_uint_le(rig_stats(rig).resident_bytes, 2 * MIB);
	ck_assert_uint_gt(rig_stats(rig).pages_migrated, 0);
	probe_all(shadows[0]);
	shadow_free(shadows[0]);
	rig_close(rig);
}
END_TEST

START_TEST(test_memory_moves_between_models_of_different_page_sizes)
{
	struct rig *rig = rig_open(_i, 4 * MIB, 0);
	struct rig_model wide = rig_default_model();
	struct shadow *small_pages = shadow_of_length(&rig->model, 4000), *large_pages;

	wide.dtype = KVP_F32;
	for (uint32_t i = 0; i < wide.nr_layers; i++)
		wide.layers[i].key_dim = 48;
	rig_add_model(rig, &wide);
	large_pages = shadow_of_length(&wide, 1500);
	settle_pager(rig->pager);
	ck_assert_uint_gt(resident_bytes(large_pages), 2 * MIB);
	decode(rig, small_pages, 4);
	ck_assert_uint_gt(resident_bytes(small_pages), 2 * MIB);
	probe_all(large_pages);
	ck_assert_uint_le(rig_stats(rig).resident_peak_bytes, 4 * MIB);
	shadow_free(small_pages);
	shadow_free(large_pages);
	rig_close(rig);
}
END_TEST

START_TEST(test_a_sequence_that_is_forked_at_every_step_still_counts_as_running)
{
	struct rig *rig = rig_open(_i, 2 * MIB, 0);
	struct shadow *beam = shadow_of_length(&rig->model, 1000);
	struct shadow *idle = shadow_of_length(&rig->model, 1500);

	for (int step = 0; step < 4; step++) {
		struct shadow *parent = beam;

		require_ok(shadow_fork(parent, &beam));
		shadow_free(parent);
		decode(rig, beam, 1);
	}
	ck_assert_uint_eq(resident_bytes(beam), shadow_stats(beam).page_bytes);
	shadow_free(beam);
	shadow_free(idle);
	rig_close(rig);
}
END_TEST

START_TEST(test_beams_read_their_shared_prompt_once)
{
	struct rig *rig = rig_open(_i, MIB, 0);
	struct rig_model model = rig_default_model();
	uint32_t scale = rig->kind == RIG_CUDA ? 2 : 1;
	struct shadow *beams[4];
	uint64_t read_before;

	/* The beams must fit one round, and CUDA's lanes need more scratch for that. */
	require_ok(rig_set_budget(rig, scale * scale * MIB));
	model.nr_layers *= scale;
	rig_add_model(rig, &model);
	beams[0] = shadow_of_length(&model, 3001);
	for (int i = 1; i < 4; i++)
		require_ok(shadow_fork(beams[0], &beams[i]));
	require_ok(shadow_truncate(beams[2], 2500));
	read_before = rig_stats(rig).disk_read_bytes;
	require_ok(probe_step(beams, 4, 1));
	ck_assert_uint_lt(rig_stats(rig).disk_read_bytes - read_before,
			  scale * 3300 * RIG_TOKEN_BYTES);
	ck_assert_uint_gt(rig_stats(rig).disk_read_bytes - read_before, MIB);
	for (int i = 0; i < 4; i++)
		shadow_free(beams[i]);
	rig_close(rig);
}
END_TEST

START_TEST(test_a_full_pager_accepts_any_larger_budget)
{
	struct rig *rig = rig_open(_i, 2 * MIB - 16 * KIB, RIG_NO_DISK);
	struct shadow *shadow = shadow_create(&rig->model, 0);

	while (!shadow_grow(shadow, 32))
		;
	require_ok(rig_set_budget(rig, 2 * MIB));
	shadow_free(shadow);
	rig_close(rig);
}
END_TEST

START_TEST(test_background_reclaim_ends_when_others_free_the_room)
{
	struct rig *rig = rig_open(RIG_CPU, MIB, 0);
	struct shadow *shadow = shadow_of_length(&rig->model, 100);

	/* As between two batches, while it waits for their writes. */
	pthread_mutex_lock(&rig->pager->lock);
	rig->pager->reclaiming = true;
	pthread_mutex_unlock(&rig->pager->lock);
	require_ok(shadow_truncate(shadow, 50));
	require(!rig->pager->reclaiming);
	shadow_free(shadow);
	rig_close(rig);
}
END_TEST

/* The free frames in arenas that also hold pages, as a number of arenas. */
static double holes_in_arenas(struct rig *rig)
{
	double holes = 0;

	pthread_mutex_lock(&rig->pager->lock);
	kvp_list_for_each_item(class, &rig->pager->pool.classes, struct kvp_class, link)
		kvp_list_for_each_item(arena, &class->arenas[KVP_ARENAS_PARTIAL], struct kvp_arena,
				       link)
			holes += (double)arena->nr_free / arena->nr_frames;
	pthread_mutex_unlock(&rig->pager->lock);
	return holes;
}

START_TEST(test_holes_that_keep_cutting_reads_up_are_closed)
{
	struct rig *rig = rig_open(RIG_CPU, 4 * MIB, 0);
	struct shadow *visitor = shadow_of_length(&rig->model, 1200), *twins[2];

	require_ok(kvp_seq_advise(visitor->seq, KVP_ADVICE_PAGEOUT));
	for (int i = 0; i < 2; i++)
		twins[i] = shadow_create(&rig->model, 0);
	for (int step = 0; step < 2 * 32; step++)
		require_ok(shadow_grow(twins[step % 2], 32));
	shadow_free(twins[1]);
	ck_assert_double_ge(holes_in_arenas(rig), 3);
	for (int visit = 0; visit < 200 && holes_in_arenas(rig) >= 3; visit++) {
		require_ok(kvp_seq_pin(visitor->seq));
		kvp_seq_unpin(visitor->seq);
		require_ok(kvp_seq_advise(visitor->seq, KVP_ADVICE_PAGEOUT));
	}
	ck_assert_double_lt(holes_in_arenas(rig), 3);
	probe_all(twins[0]);
	probe_all(visitor);
	shadow_free(twins[0]);
	shadow_free(visitor);
	rig_close(rig);
}
END_TEST

static void *take_long_prompt(void *shadow)
{
	for (int step = 0; step < 24; step++)
		require_ok(shadow_grow(shadow, 256));
	return NULL;
}

/* The disk hangs, so a step that had to wait for a write would hang too. */
START_TEST(test_a_prompt_that_waits_for_the_disk_leaves_room_for_decoding)
{
	struct rig *rig = rig_open(RIG_CPU, 6 * MIB, 0);
	struct shadow *decoding = shadow_of_length(&rig->model, 64);
	struct shadow *prompt = shadow_create(&rig->model, 0);
	struct stall *stall = stall_begin(rig->pager);
	pthread_t thread;

	if (_i)
		rig_stop_background(rig);
	require_ok(kvp_seq_pin(decoding->seq));
	require(!pthread_create(&thread, NULL, take_long_prompt, prompt));
	while (!rig_stats(rig).direct_reclaims)
		usleep(1000);
	require_ok(probe_step(&decoding, 1, 1));
	stall_end(stall);
	require(!pthread_join(thread, NULL));
	probe_all(decoding);
	shadow_free(prompt);
	shadow_free(decoding);
	rig_close(rig);
}
END_TEST

START_TEST(test_a_long_sequence_is_paged_out_whole_in_several_batches)
{
	struct rig *rig = rig_open(RIG_CPU, 64 * MIB, 0);
	struct shadow *shadow = shadow_of_length(&rig->model, 17000);

	require_ok(kvp_seq_advise(shadow->seq, KVP_ADVICE_PAGEOUT));
	ck_assert_uint_eq(resident_bytes(shadow), 0);
	ck_assert_uint_eq(rig_stats(rig).disk_written_bytes, shadow_stats(shadow).page_bytes);
	shadow_free(shadow);
	rig_close(rig);
}
END_TEST

Suite *kvp_reclaim_suite(void)
{
	Suite *suite = suite_create("reclaim");
	TCase *tcase = rig_case(suite, "reclaim", NULL);

	rig_add_test(tcase, test_what_fits_in_ram_never_touches_the_disk);
	rig_add_test(tcase, test_idle_sequences_go_first_and_come_back_when_they_run);
	rig_add_test(tcase, test_one_sequence_larger_than_ram_streams_without_thrashing);
	rig_add_test(tcase, test_sequences_that_take_turns_do_not_thrash);
	rig_add_test(tcase, test_background_reclaim_keeps_room_so_that_steps_need_not);
	rig_add_test(tcase, test_a_clean_page_is_written_once);
	rig_add_test(tcase, test_advice_moves_sequences_ahead_of_their_use);
	rig_add_test(tcase, test_pages_behind_a_window_go_before_those_in_use);
	rig_add_test(tcase, test_the_budget_shrinks_and_grows_under_a_running_sequence);
	rig_add_test(tcase, test_without_a_disk_shrinking_compacts_or_is_refused);
	rig_add_test(tcase, test_memory_moves_between_models_of_different_page_sizes);
	rig_add_test(tcase, test_a_sequence_that_is_forked_at_every_step_still_counts_as_running);
	rig_add_test(tcase, test_a_full_pager_accepts_any_larger_budget);
	rig_add_test(tcase, test_beams_read_their_shared_prompt_once);
	tcase_add_test(tcase, test_background_reclaim_ends_when_others_free_the_room);
	tcase_add_test(tcase, test_holes_that_keep_cutting_reads_up_are_closed);
	tcase_add_loop_test(tcase, test_a_prompt_that_waits_for_the_disk_leaves_room_for_decoding,
			    0, 2);
	tcase_add_test(tcase, test_a_long_sequence_is_paged_out_whole_in_several_batches);
	kvp_add_pause_tests(suite);
	return suite;
}
