/* goldfinch.c - a model of GoldFinch's shape on one shared stream of latents. */
#include <math.h>

#include "tests/latent/cases.h"
#include "tests/latent/finch.h"

#define BUDGET_BYTES (768 * KIB)
#define LOGIT_TOLERANCE 2e-4

static int32_t best_of(const float logits[FINCH_VOCABULARY])
{
	int32_t best = 0;

	for (int32_t id = 1; id < FINCH_VOCABULARY; id++)
		best = logits[id] > logits[best] ? id : best;
	return best;
}

static void make_prompt(int32_t *ids, uint32_t nr_tokens)
{
	uint64_t state = 1;

	for (uint32_t i = 0; i < nr_tokens; i++)
		ids[i] = (int32_t)kvp_random_below(&state, FINCH_VOCABULARY);
}

/* Before each step all its pages go to disk, and so the step must read them back. */
START_TEST(test_it_decodes_through_spilled_pages_as_it_does_densely)
{
	struct finch *dense, *paged;
	struct shadow *holder;
	int32_t ids[FINCH_MAX_TOKENS];
	uint32_t nr_tokens, nr_steps;
	uint64_t decoded = 0;

	fixture_open(_i, finch_model(3), BUDGET_BYTES, 0);
	holder = fixture_grown(0, NULL);
	dense = finch_create(&scene.model, NULL);
	paged = finch_create(&scene.model, holder->seq);
	nr_tokens = rig_scaled(scene.rig, 90, 30);
	nr_steps = rig_scaled(scene.rig, 12, 4);
	make_prompt(ids, nr_tokens);
	for (uint32_t step = 0; step < nr_steps; step++, nr_tokens = 1) {
		const uint64_t nr_faulted = rig_stats(scene.rig).pages_faulted;
		float expected[FINCH_VOCABULARY], got[FINCH_VOCABULARY];

		finch_forward(dense, ids, nr_tokens, expected);
		finch_forward(paged, ids, nr_tokens, got);
		for (int id = 0; id < FINCH_VOCABULARY; id++)
			require_msg(fabsf(got[id] - expected[id]) < LOGIT_TOLERANCE,
				    "step %u: token %d has the logit %g, not %g", step, id, got[id],
				    expected[id]);
		ids[0] = best_of(got);
		require(ids[0] == best_of(expected));
		decoded |= UINT64_C(1) << ids[0];
		require(!step || rig_stats(scene.rig).pages_faulted > nr_faulted);
		scene_page_out(holder);
	}
	ck_assert_int_gt(__builtin_popcountll(decoded), nr_steps / 2);
	finch_free(dense);
	finch_free(paged);
}
END_TEST

static struct kvp_seq_stats stats_with(uint32_t nr_layers)
{
	struct rig_model model = finch_model(nr_layers);
	struct shadow *holder = (rig_add_model(scene.rig, &model), shadow_create(&model, 0));
	struct finch *finch = finch_create(&model, holder->seq);
	struct kvp_seq_stats stats;
	float logits[FINCH_VOCABULARY];
	int32_t ids[64];

	make_prompt(ids, ARRAY_SIZE(ids));
	finch_forward(finch, ids, ARRAY_SIZE(ids), logits);
	stats = shadow_stats(holder);
	finch_free(finch);
	shadow_free(holder);
	return stats;
}

START_TEST(test_its_bytes_per_token_do_not_depend_on_the_number_of_layers)
{
	struct kvp_seq_stats shallow, deep;

	fixture_open(SETUP_CPU, finch_model(1), AMPLE_BYTES, RIG_NO_DISK);
	shallow = stats_with(1);
	deep = stats_with(RIG_MAX_LAYERS);
	ck_assert_uint_eq(deep.page_bytes, shallow.page_bytes);
	ck_assert_uint_eq(deep.footprint_bytes, shallow.footprint_bytes);
	ck_assert_uint_eq(deep.kept_tokens, 64);
	/* Less than a single layer's keys and values. */
	ck_assert_uint_lt(deep.footprint_bytes, sizeof(float[64][2][FINCH_WIDTH]));
}
END_TEST

void add_goldfinch_tests(TCase *tcase)
{
	add_on_cpu_and_device(tcase, test_it_decodes_through_spilled_pages_as_it_does_densely);
	tcase_add_test(tcase, test_its_bytes_per_token_do_not_depend_on_the_number_of_layers);
	add_on_cuda(test_it_decodes_through_spilled_pages_as_it_does_densely);
}
