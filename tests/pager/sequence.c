/* sequence.c - steps, forks and truncation, with most pages on disk. */
#include "tests/support/probe.h"

#define RAM_BYTES (512 * KIB)

START_TEST(test_a_sequence_many_times_its_ram_reads_back_bit_for_bit)
{
	struct rig *rig = rig_open(_i, RAM_BYTES, 0);
	struct shadow *shadow = shadow_of_length(&rig->model, 4000);
	struct kvp_stats stats;

	probe_all(shadow);
	require_ok(shadow_check_read(shadow, 2, 1001, 77));
	stats = rig_stats(rig);
	ck_assert_uint_eq(stats.logical_bytes, 4000 * RIG_TOKEN_BYTES);
	ck_assert_uint_le(stats.resident_peak_bytes, RAM_BYTES);
	ck_assert_uint_ge(stats.pages_spilled * RIG_PAGE_BYTES, stats.logical_bytes - RAM_BYTES);
	ck_assert_uint_ge(stats.pages_faulted * RIG_PAGE_BYTES, stats.logical_bytes - RAM_BYTES);
	shadow_free(shadow);
	rig_close(rig);
}
END_TEST

START_TEST(test_freeing_gives_back_every_byte_and_swap_is_reused)
{
	struct rig *rig = rig_open(_i, RAM_BYTES, 0);
	struct kvp_stats first = { 0 }, stats;

	for (int round = 0; round < 4; round++) {
		shadow_free(shadow_of_length(&rig->model, 1500));
		settle_pager(rig->pager);
		stats = rig_stats(rig);
		if (!round)
			first = stats;
		ck_assert_uint_eq(stats.swap_bytes + stats.logical_bytes + stats.sequences, 0);
		ck_assert_uint_eq(stats.metadata_bytes, first.metadata_bytes);
		ck_assert_uint_eq(stats.swap_file_bytes, first.swap_file_bytes);
	}
	ck_assert_uint_gt(stats.disk_written_bytes, 2 * stats.swap_file_bytes);
	rig_close(rig);
}
END_TEST

START_TEST(test_an_aborted_step_leaves_no_trace)
{
	struct rig *rig = rig_open(_i, RAM_BYTES, 0);
	struct shadow *shadow = shadow_of_length(&rig->model, 45);
	uint64_t page_bytes = shadow_stats(shadow).page_bytes;

	require_ok(shadow_begin(shadow, 2000));
	require_ok(shadow_append(shadow, 0, 2000));
	require_ok(shadow_append(shadow, 1, 700));
	require_ok(probe_layer(&shadow, 1, 1, 2));
	require_error(shadow_commit(shadow), -EINVAL, "layer 1 has 700 of the step's 2000 tokens");
	validate_pager(rig->pager);
	shadow_abort(shadow);
	ck_assert_uint_eq(shadow_stats(shadow).page_bytes, page_bytes);
	probe_all(shadow);
	require_ok(probe_step(&shadow, 1, 30));
	probe_all(shadow);
	shadow_free(shadow);
	rig_close(rig);
}
END_TEST

START_TEST(test_a_fork_shares_pages_and_copies_only_the_last)
{
	struct rig *rig = rig_open(_i, 4 * MIB, RIG_NO_DISK);
	struct shadow *family[9] = { shadow_of_length(&rig->model, 2010) };

	/* Nine dense copies would take 18 MiB. */
	for (size_t i = 1; i < ARRAY_SIZE(family); i++)
		require_ok(shadow_fork(family[0], &family[i]));
	ck_assert_uint_eq(rig_stats(rig).pages_copied, 0);
	require_ok(probe_step(family, ARRAY_SIZE(family), 1));
	/* The last to write owns the page by then. */
	ck_assert_uint_eq(rig_stats(rig).pages_copied, 8 * 8);
	for (size_t i = 0; i < ARRAY_SIZE(family); i++) {
		probe_all(family[i]);
		shadow_free(family[i]);
	}
	rig_close(rig);
}
END_TEST

START_TEST(test_forks_of_swapped_pages_diverge_and_outlive_their_parent)
{
	struct rig *rig = rig_open(_i, RAM_BYTES, 0);
	struct shadow *parent = shadow_of_length(&rig->model, 1000), *children[2];

	require_ok(kvp_seq_advise(parent->seq, KVP_ADVICE_PAGEOUT));
	require_ok(shadow_fork(parent, &children[0]));
	require_ok(shadow_fork(parent, &children[1]));
	require_ok(shadow_truncate(children[1], 333));
	require_ok(probe_step(children, 2, 3));
	probe_all(parent);
	shadow_free(parent);
	for (int i = 0; i < 2; i++) {
		require_ok(probe_step(&children[i], 1, 1));
		probe_all(children[i]);
	}
	shadow_free(children[0]);
	shadow_free(children[1]);
	rig_close(rig);
}
END_TEST

START_TEST(test_a_truncated_page_is_rewritten_on_disk_too)
{
	struct rig *rig = rig_open(_i, RAM_BYTES, 0);
	struct shadow *shadow = shadow_of_length(&rig->model, 200);
	static const uint32_t lengths[] = { 200, 170, 160, 33, 32, 1, 0 };

	for (size_t i = 0; i < ARRAY_SIZE(lengths); i++) {
		require_ok(kvp_seq_advise(shadow->seq, KVP_ADVICE_PAGEOUT));
		require_ok(shadow_truncate(shadow, lengths[i]));
		probe_all(shadow);
		require_ok(shadow_grow(shadow, 7));
		require_ok(kvp_seq_advise(shadow->seq, KVP_ADVICE_PAGEOUT));
		probe_all(shadow);
	}
	shadow_free(shadow);
	rig_close(rig);
}
END_TEST

START_TEST(test_two_layers_read_one_stream)
{
	struct rig *rig = rig_open(_i, RAM_BYTES, 0);
	struct rig_model model = rig_default_model();
	struct shadow *shadow;

	/* Layers 0, 2 and 3 have the same KV, but their own queries and windows. */
	model.layers[0].window = 50;
	model.layers[2].shares_back = 2;
	model.layers[3].shares_back = 1;
	model.layers[3].nr_q_heads = 10;
	rig_add_model(rig, &model);
	shadow = shadow_create(&model, KVP_SEQ_TRIM_WINDOWS);
	require_ok(shadow_grow(shadow, 2045));
	require_ok(probe_step(&shadow, 1, 3));
	probe_all(shadow);
	ck_assert_uint_eq(shadow_stats(shadow).page_bytes, 2048 * RIG_TOKEN_BYTES / 2);
	ck_assert_uint_gt(rig_stats(rig).pages_faulted, 0);
	require_ok(shadow_begin(shadow, 1));
	require_error(shadow_append(shadow, 3, 1), -EINVAL, "reads the streams of layer 0");
	shadow_free(shadow);
	rig_close(rig);
}
END_TEST

START_TEST(test_trimmed_windows_bound_memory_and_refuse_what_is_gone)
{
	struct rig *rig = rig_open(_i, RAM_BYTES, RIG_NO_DISK);
	struct rig_model model = rig_default_model();
	struct shadow *shadow, *child;

	for (uint32_t i = 0; i < model.nr_layers; i++)
		model.layers[i].window = 64;
	rig_add_model(rig, &model);
	shadow = shadow_create(&model, KVP_SEQ_TRIM_WINDOWS);
	while (shadow->nr_tokens < 2000)
		require_ok(shadow_grow(shadow, 50));
	require_error(shadow_truncate(shadow, 1900), -ERANGE, "trimmed");
	require_error(shadow_check_read(shadow, 0, 0, 1), -ERANGE, "starts at 1856");
	require_error(probe_layer(&shadow, 1, 0, 200), -ERANGE, "trimmed");
	require_ok(shadow_truncate(shadow, 1950));
	require_ok(shadow_fork(shadow, &child));
	require_ok(probe_step(&child, 1, 5));
	require_ok(shadow_truncate(shadow, 0));
	require_ok(probe_step(&shadow, 1, 40));
	probe_all(shadow);
	shadow_free(shadow);
	shadow_free(child);
	rig_close(rig);
}
END_TEST

START_TEST(test_token_ids_are_unknown_where_none_were_given)
{
	struct rig *rig = rig_open(_i, RAM_BYTES, RIG_NO_DISK);
	static const int32_t given[] = { 7, 8 }, expected[] = { -1, -1, 7, 8, -1, -1 };
	uint16_t zeros[2 * 2 * 32] = { 0 };
	struct kvp_tensor rows = { .data = zeros };
	struct kvp_seq *seq;
	int32_t ids[6];

	require_ok(kvp_seq_create(rig->model.handle, NULL, &seq));
	/* The sequence keeps its model alive, and the pager frees both. */
	kvp_model_free(rig->model.handle);
	for (int step = 0; step < 3; step++) {
		require_ok(kvp_step_begin(seq, 2, step == 1 ? given : NULL));
		for (uint32_t layer = 0; layer < 4; layer++)
			require_ok(kvp_seq_append(seq, layer, 2, &rows, &rows));
		require_ok(kvp_step_commit(seq));
	}
	require_ok(kvp_seq_read_tokens(seq, 0, 6, ids));
	require(!memcmp(ids, expected, sizeof(ids)));
	rig_close(rig);
}
END_TEST

Suite *kvp_sequence_suite(void)
{
	Suite *suite = suite_create("sequence");
	TCase *tcase = rig_case(suite, "sequence", NULL);

	rig_add_test(tcase, test_a_sequence_many_times_its_ram_reads_back_bit_for_bit);
	rig_add_test(tcase, test_freeing_gives_back_every_byte_and_swap_is_reused);
	rig_add_test(tcase, test_an_aborted_step_leaves_no_trace);
	rig_add_test(tcase, test_a_fork_shares_pages_and_copies_only_the_last);
	rig_add_test(tcase, test_forks_of_swapped_pages_diverge_and_outlive_their_parent);
	rig_add_test(tcase, test_a_truncated_page_is_rewritten_on_disk_too);
	rig_add_test(tcase, test_two_layers_read_one_stream);
	rig_add_test(tcase, test_trimmed_windows_bound_memory_and_refuse_what_is_gone);
	rig_add_test(tcase, test_token_ids_are_unknown_where_none_were_given);
	return suite;
}
