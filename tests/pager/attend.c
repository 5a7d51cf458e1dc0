/* attend.c - batched attention through the pager. */
#include "tests/support/probe.h"

static struct rig_model odd_model(void)
{
	struct rig_model model = rig_default_model();

	model.dtype = KVP_BF16;
	model.page_tokens = 16;
	model.nr_layers = 2;
	model.layers[0].nr_q_heads = 6;
	model.layers[0].key_dim = 24;
	model.layers[0].value_dim = 40;
	model.layers[1].nr_kv_heads = 1;
	model.layers[1].window = 100;
	return model;
}

START_TEST(test_a_ragged_batch_with_every_option_matches_the_reference)
{
	static const uint32_t lengths[] = { 1, 1500, 300, 16 }, nr_queries[] = { 1, 2, 70, 16 };
	static const float sink_logits[] = { 1, -2, 3, 0, 5, -6 };
	struct rig *rig = rig_open(_i, MIB, 0);
	struct rig_model model = odd_model();
	struct shadow *shadows[4];
	uint32_t first_visible[70];

	rig_add_model(rig, &model);
	for (uint32_t q = 0; q < 70; q++)
		first_visible[q] = (230 + q) / 48 * 48 + (q == 9 ? 1000 : 0);
	for (int i = 0; i < 4; i++) {
		shadows[i] = shadow_of_length(&model, lengths[i]);
		require_ok(kvp_seq_advise(shadows[i]->seq, KVP_ADVICE_PAGEOUT));
	}
	for (uint32_t layer = 0; layer < 2; layer++) {
		struct kvp_attend_call call =
			KVP_INIT(kvp_attend_call, .layer = layer, .scale = 0.3f, .softcap = 4,
				 .sink_logits = sink_logits);
		struct kvp_attend_item items[4];

		for (int i = 0; i < 4; i++)
			items[i] = probe_item(shadows[i], layer, nr_queries[i], true);
		items[2].first_visible = first_visible;
		require_ok(probe_attend(shadows[0], &call, items, 4));
		for (int i = 0; i < 4; i++) {
			probe_check(shadows[i], &call, &items[i]);
			probe_free(&items[i]);
		}
	}
	for (int i = 0; i < 4; i++)
		shadow_free(shadows[i]);
	rig_close(rig);
}
END_TEST

START_TEST(test_a_prefill_larger_than_ram_and_scratch_is_right)
{
	struct rig *rig = rig_open(_i, 256 * KIB, 0);
	struct shadow *shadow = shadow_of_length(&rig->model, 1013);

	require_ok(probe_step(&shadow, 1, rig_scaled(rig, 150, 8)));
	ck_assert_uint_gt(rig_stats(rig).pages_faulted, 0);
	ck_assert_uint_le(rig_stats(rig).resident_peak_bytes, 256 * KIB);
	shadow_free(shadow);
	rig_close(rig);
}
END_TEST

START_TEST(test_a_prefill_takes_its_pages_as_they_come_from_disk)
{
	struct rig *rig = rig_open(_i, 8 * MIB, 0);
	struct shadow *shadow = shadow_of_length(&rig->model, 500);

	require_ok(kvp_seq_advise(shadow->seq, KVP_ADVICE_PAGEOUT));
	require_ok(probe_layer(&shadow, 1, 2, 70));
	ck_assert_uint_gt(rig_stats(rig).pages_faulted, 0);
	shadow_free(shadow);
	rig_close(rig);
}
END_TEST

START_TEST(test_a_batch_of_more_heads_than_one_round_takes)
{
	struct rig *rig = rig_open(_i, MIB, 0);
	struct shadow *shadows[70];

	for (size_t i = 0; i < ARRAY_SIZE(shadows); i++)
		shadows[i] = shadow_of_length(&rig->model, 1 + i);
	require_ok(probe_step(shadows, ARRAY_SIZE(shadows), 1));
	for (size_t i = 0; i < ARRAY_SIZE(shadows); i++)
		shadow_free(shadows[i]);
	rig_close(rig);
}
END_TEST

START_TEST(test_no_bit_depends_on_where_pages_are_or_on_the_budget)
{
	static const uint32_t nr_queries[] = { 1, 5, 200 };
	struct rig *rig = rig_open(_i, 16 * MIB, 0);
	struct shadow *shadow = shadow_of_length(&rig->model, 2500);
	struct kvp_attend_call call = KVP_INIT(kvp_attend_call, .layer = 1);
	struct kvp_attend_item in_ram[3];
	/* The budget decides how several queries are cut, and on CUDA their bits depend on that. */
	int nr_items = rig->kind == RIG_CUDA ? 1 : 3;

	for (int i = 0; i < nr_items; i++) {
		in_ram[i] = probe_item(shadow, 1, nr_queries[i], true);
		require_ok(probe_attend(shadow, &call, &in_ram[i], 1));
	}
	ck_assert_uint_eq(rig_stats(rig).pages_faulted, 0);
	require_ok(rig_set_budget(rig, 384 * KIB));
	for (int i = 0; i < nr_items; i++) {
		struct kvp_attend_item item = probe_item(shadow, 1, nr_queries[i], true);

		require_ok(probe_attend(shadow, &call, &item, 1));
		ck_assert_mem_eq(item.output.data, in_ram[i].output.data,
				 sizeof(float) * nr_queries[i] * 4 * 32);
		ck_assert_mem_eq(item.token_mass, in_ram[i].token_mass, sizeof(float) * 2 * 2500);
		probe_free(&item);
		probe_free(&in_ram[i]);
	}
	ck_assert_uint_gt(rig_stats(rig).pages_faulted, 0);
	shadow_free(shadow);
	rig_close(rig);
}
END_TEST

static unsigned int most_threads_lent;

/* Has GOMP_parallel's signature. Running the work twice must be as good as once. */
static void lend_threads(void (*work)(void *), void *arg, unsigned int nr_threads,
			 unsigned int flags)
{
	require(!flags);
	most_threads_lent = kvp_max(most_threads_lent, nr_threads);
	work(arg);
	work(arg);
}

START_TEST(test_the_engine_can_lend_its_threads)
{
	struct rig *rig = rig_open(RIG_CPU, 16 * MIB, RIG_NO_DISK);
	struct shadow *shadow = shadow_of_length(&rig->model, 5000);
	struct kvp_attend_call call = KVP_INIT(kvp_attend_call, .executor = kvp_executor_openmp,
					       .executor_context = lend_threads, .nr_threads = 5);
	struct kvp_attend_item item = probe_item(shadow, 0, 1, false);

	require_ok(kvp_attend(&call, &item, 1));
	probe_check(shadow, &call, &item);
	ck_assert_uint_eq(most_threads_lent, 5);
	probe_free(&item);
	shadow_free(shadow);
	rig_close(rig);
}
END_TEST

START_TEST(test_token_mass_for_a_few_queries_is_cut_to_fit_the_scratch)
{
	struct rig *rig = rig_open(_i, 512 * KIB, 0);
	struct rig_model model = rig_default_model();
	struct kvp_attend_call call = KVP_INIT(kvp_attend_call);
	struct kvp_attend_item item;
	struct shadow *shadow;

	model.nr_layers = 1;
	rig_add_model(rig, &model);
	/* All ten queries' weights together would take more than the budget. */
	shadow = shadow_of_length(&model, 7013);
	item = probe_item(shadow, 0, 10, true);
	require_ok(probe_attend(shadow, &call, &item, 1));
	probe_check(shadow, &call, &item);
	ck_assert_uint_le(rig_stats(rig).resident_peak_bytes, 512 * KIB);
	probe_free(&item);
	shadow_free(shadow);
	rig_close(rig);
}
END_TEST

Suite *kvp_attend_suite(void)
{
	Suite *suite = suite_create("attend");
	TCase *tcase = rig_case(suite, "attend", NULL);

	rig_add_test(tcase, test_a_ragged_batch_with_every_option_matches_the_reference);
	rig_add_test(tcase, test_a_prefill_larger_than_ram_and_scratch_is_right);
	rig_add_test(tcase, test_a_prefill_takes_its_pages_as_they_come_from_disk);
	rig_add_test(tcase, test_a_batch_of_more_heads_than_one_round_takes);
	rig_add_test(tcase, test_no_bit_depends_on_where_pages_are_or_on_the_budget);
	tcase_add_test(tcase, test_the_engine_can_lend_its_threads);
	rig_add_test(tcase, test_token_mass_for_a_few_queries_is_cut_to_fit_the_scratch);
	return suite;
}
