/* choice.c - which archived pages a query reads. */
#include <math.h>

#include "tests/recall/cases.h"

#define LENGTH 2000
#define PAGE_TOKENS 32
#define NR_PAGES (LENGTH / PAGE_TOKENS)
#define DIM 64

/* Those of which the latest query left a token unread. */
static uint64_t skipped_pages(const struct shadow *shadow, uint32_t layer, uint32_t head)
{
	struct listing listing = listing_read(shadow, layer, head);
	uint64_t pages = 0;

	for (uint32_t i = 0; i < listing.nr_tokens; i++)
		if (listing.tokens[i].flags & KVP_KEPT_SKIPPED)
			pages |= UINT64_C(1) << listing.tokens[i].position / PAGE_TOKENS;
	listing_free(&listing);
	return pages;
}

START_TEST(test_a_needle_that_eviction_loses_is_found_at_any_depth)
{
	struct shadow *recalling, *forgetting;
	uint32_t nr_needles = 0, nr_lost = 0;

	/* On a device the lower tier is RAM. */
	scene_open_on(_i == RIG_DEFERRED ? rig_open_tiers(_i, 16 * MIB, 16 * MIB, RIG_NO_DISK) :
					   rig_open(_i, 16 * MIB, 0),
		      scene_model(1));
	recalling = scene_grown(LENGTH, "auto:ratio=6,tolerance=0.3");
	forgetting = scene_grown(LENGTH, "auto:ratio=16,recall=off");
	for (uint32_t at = 5; at < LENGTH; at += 181, nr_needles++) {
		require_msg(finds_needle(recalling, at), "the needle at %u is lost", at);
		nr_lost += !finds_needle(forgetting, at);
	}
	ck_assert_uint_gt(nr_lost, nr_needles / 2);
	ck_assert_uint_lt(rig_stats(scene.rig).pages_recalled, nr_needles * 2 * NR_PAGES / 4);
	ck_assert_uint_gt(shadow_stats(recalling).pages_refaulted, 0);
}
END_TEST

/* The old summaries are the parent's still, and would hide the child's new tokens. */
START_TEST(test_tokens_that_replace_summarized_ones_are_found)
{
	struct shadow *parent, *child;

	scene_open(_i, 16 * MIB);
	parent = scene_grown(1000, COLD_AUTO ",tolerance=0.02");
	require_ok(shadow_fork(parent, &child));
	scene_add(child);
	for (uint32_t length = 700; length > 300; length -= 350) {
		require_ok(shadow_truncate(child, length));
		scene_grow(child, 1000);
		validate_pager(scene.rig->pager);
		for (uint32_t at = length - 1; at < 900; at += at < length ? 1 : 150)
			require(finds_needle(child, at) && finds_needle(parent, at));
	}
}
END_TEST

/* Then the hot tokens give no measure of what a page would have to weigh. */
START_TEST(test_a_needle_is_found_where_no_hot_token_is_in_view)
{
	const uint32_t first_visible = 32;
	struct kvp_attend_call call = KVP_INIT(kvp_attend_call);
	struct kvp_attend_item item;
	struct shadow *shadow;

	scene_open(_i, 16 * MIB);
	shadow = scene_grown(LENGTH, "auto:ratio=100,tolerance=0.1");
	require_ok(shadow_truncate(shadow, 32 * PAGE_TOKENS));
	item = needle_item(shadow, 0, 500);
	item.first_visible = &first_visible;
	require_ok(probe_attend(shadow, &call, &item, 1));
	listing_check(shadow, &call, &item, true, NULL);
	require(needle_is_in_output(shadow, 0, 500, &item));
	probe_free(&item);
}
END_TEST

START_TEST(test_a_lower_tolerance_reads_a_superset)
{
	static const double tolerances[] = { 1, 0.2, 0.07, 1e-9 };
	uint64_t skipped[ARRAY_SIZE(tolerances)], ppm[ARRAY_SIZE(tolerances)];
	const int32_t *ids = NULL;
	uint32_t nr_changes = 0;

	scene_open(RIG_CPU, 16 * MIB);
	for (size_t i = 0; i < ARRAY_SIZE(tolerances); i++) {
		struct shadow *shadow = scene_grown(0, COLD_AUTO ",tolerance=%.9f", tolerances[i]);

		shadow->script = ids;
		scene_grow(shadow, LENGTH);
		ids = shadow->ids;
		ppm[i] = rig_stats(scene.rig).recall_skipped_ppm;
		require_ok(listing_attend(&shadow, 1, 0, 1, &(struct manner){ .sharpness = 3 }));
		ppm[i] = rig_stats(scene.rig).recall_skipped_ppm - ppm[i];
		skipped[i] = skipped_pages(shadow, 0, 1);
		require(!i || !(skipped[i] & ~skipped[i - 1]));
		nr_changes += i && skipped[i] != skipped[i - 1];
		require(ppm[i] <= (i ? ppm[i - 1] : 4 * 1000000) && (ppm[i] || !skipped[i]));
	}
	ck_assert_uint_eq(skipped[ARRAY_SIZE(tolerances) - 1] + ppm[ARRAY_SIZE(tolerances) - 1], 0);
	ck_assert_uint_ge(nr_changes, 2);
	ck_assert_uint_eq(rig_stats(scene.rig).recall_rows, 4 * ARRAY_SIZE(tolerances));
}
END_TEST

static double distance(const float *a, const float *b)
{
	double sum = 0;

	for (uint32_t c = 0; c < DIM; c++)
		sum += (a[c] - b[c]) * (a[c] - b[c]);
	return sqrt(sum);
}

/* A query of zeros weighs all tokens alike, so its exact output is the mean value. */
START_TEST(test_the_mean_value_stands_in_for_what_is_skipped)
{
	struct kvp_attend_call call = KVP_INIT(kvp_attend_call);
	float mean[DIM] = { 0 }, read_mean[DIM] = { 0 }, *values;
	uint32_t nr_read = 0, nr_skipped, skipped = 0;
	struct kvp_attend_item item;
	struct listing listing;
	struct shadow *shadow;

	scene_open(_i, 16 * MIB);
	shadow = scene_grown(NR_PAGES * PAGE_TOKENS, COLD_AUTO ",tolerance=0.5");
	item = probe_item(shadow, 0, 1, false);
	memset(item.queries.data, 0, sizeof(float[2][DIM]));
	require_ok(probe_attend(shadow, &call, &item, 1));
	listing = listing_read(shadow, 0, 0);
	values = shadow_rows(shadow, 0, 0, true, 0, listing.nr_tokens);
	for (uint32_t i = 0; i < listing.nr_tokens; i++) {
		bool is_read = !(listing.tokens[i].flags & KVP_KEPT_MEAN);

		nr_read += is_read;
		skipped = is_read ? skipped : i;
		for (uint32_t c = 0; c < DIM; c++) {
			mean[c] += values[i * DIM + c] / (float)listing.nr_tokens;
			read_mean[c] +=
				is_read ? (values[i * DIM + c] - read_mean[c]) / (float)nr_read : 0;
		}
	}
	nr_skipped = listing.nr_tokens - nr_read;
	ck_assert_uint_gt(nr_skipped, 4 * nr_read);
	ck_assert_double_lt(distance(listing.values + skipped * DIM, mean), 1e-4);
	ck_assert_double_lt(distance(item.output.data, mean), distance(read_mean, mean) / 3);
	ck_assert_double_gt(expf(*item.log_sum_exp), nr_read + 0.5 * nr_skipped);
	ck_assert_double_lt(expf(*item.log_sum_exp), listing.nr_tokens);
	free(values);
	listing_free(&listing);
	probe_free(&item);
}
END_TEST

/* The paper's score, at the group's best head. */
static double quest_score(const float *keys, const float *queries)
{
	double best = -INFINITY;

	for (const float *query = queries; query < queries + 2 * DIM; query += DIM) {
		double score = 0;

		for (uint32_t c = 0; c < DIM; c++) {
			double most = -INFINITY;

			for (uint32_t token = 0; token < PAGE_TOKENS; token++)
				most = fmax(most, (double)query[c] * keys[token * DIM + c]);
			score += most;
		}
		best = fmax(best, score);
	}
	return best;
}

START_TEST(test_quest_reads_the_pages_with_the_highest_bounds)
{
	struct kvp_attend_call call = KVP_INIT(kvp_attend_call, .layer = 1);
	struct kvp_attend_item item;
	struct shadow *shadow;

	scene_open_on(rig_open(_i, 16 * MIB, _i % 2 ? 0 : RIG_NO_DISK), scene_model(2));
	shadow = scene_grown(LENGTH, "quest:budget=200,dense=1%s", _i % 2 ? ",ratio=4" : "");
	item = probe_item(shadow, 1, 1, false);
	require_ok(probe_attend(shadow, &call, &item, 1));
	listing_check(shadow, &call, &item, true, NULL);
	for (uint32_t head = 0; head < 2; head++) {
		float *keys = shadow_rows(shadow, 1, head, false, 0, LENGTH);
		uint64_t skipped = skipped_pages(shadow, 1, head);
		double worst_read = INFINITY, best_skipped = -INFINITY;

		for (size_t page = 0; page < NR_PAGES; page++) {
			double score = quest_score(keys + page * PAGE_TOKENS * DIM,
						   (float *)item.queries.data + head * 2 * DIM);

			if (skipped >> page & 1)
				best_skipped = fmax(best_skipped, score);
			else
				worst_read = fmin(worst_read, score);
		}
		ck_assert_int_eq(NR_PAGES - __builtin_popcountll(skipped),
				 kvp_div_up(200, PAGE_TOKENS));
		ck_assert_uint_eq(skipped >> NR_PAGES, 0);
		ck_assert_double_le(best_skipped, worst_read + 1e-3);
		free(keys);
	}
	probe_free(&item);
	require_ok(probe_layer(&shadow, 1, 0, 3));
}
END_TEST

START_TEST(test_quest_with_a_budget_over_the_length_is_exact)
{
	struct shadow *shadow;

	scene_open_on(rig_open(_i, 16 * MIB, RIG_NO_DISK), scene_model(1));
	shadow = scene_grown(310, "quest:budget=400,dense=0");
	for (uint32_t nr_tokens = 1; nr_tokens < 30; nr_tokens *= 3)
		require_ok(probe_step(&shadow, 1, nr_tokens));
	probe_all(shadow);
	ck_assert_uint_gt(rig_stats(scene.rig).pages_recalled, 0);
}
END_TEST

static void append_with_key(struct shadow *shadow, float extreme)
{
	float rows[2][DIM] = { { extreme } };
	struct kvp_tensor tensor = { rows, .dtype = KVP_F32 };

	require_ok(shadow_begin(shadow, 1));
	require_ok(kvp_seq_append(shadow->seq, 0, 1, &tensor, &tensor));
	require_ok(shadow_commit(shadow));
}

/* It is in the first KV head, whose first query is as extreme. */
START_TEST(test_an_extreme_token_spoils_no_other_head_and_no_counter)
{
	static const float extremes[] = { NAN, INFINITY, 60000 };
	struct kvp_attend_call call = KVP_INIT(kvp_attend_call);
	struct kvp_attend_item item;
	struct shadow *shadow;
	float *value;

	scene_open(_i % NR_RIG_KINDS, 16 * MIB);
	shadow = scene_grown(100, _i < NR_RIG_KINDS ? COLD_AUTO ",tolerance=0.02" :
						      "quest:budget=256,dense=0");
	append_with_key(shadow, extremes[_i % ARRAY_SIZE(extremes)]);
	scene_grow(shadow, 600);
	item = needle_item(shadow, 0, 300);
	*(float *)item.queries.data = extremes[_i % ARRAY_SIZE(extremes)];
	require_ok(probe_attend(shadow, &call, &item, 1));
	value = shadow_rows(shadow, 0, 1, true, 300, 1);
	for (uint32_t c = 0; _i < NR_RIG_KINDS && c < DIM; c++)
		require(fabsf(((float *)item.output.data)[3 * DIM + c] - value[c]) < 0.05f);
	for (uint32_t c = 2 * DIM; c < 4 * DIM; c++)
		require(isfinite(((float *)item.output.data)[c]));
	ck_assert_uint_le(rig_stats(scene.rig).recall_skipped_ppm, 4 * 1000000);
	ck_assert_uint_eq(rig_stats(scene.rig).compressions_failed, 0);
	free(value);
	probe_free(&item);
}
END_TEST

void add_recall_choice_tests(TCase *tcase)
{
	rig_add_test(tcase, test_a_needle_that_eviction_loses_is_found_at_any_depth);
	tcase_add_loop_test(tcase, test_tokens_that_replace_summarized_ones_are_found,
			    RIG_CPU_THREAD_IO, NR_RIG_KINDS);
	tcase_add_loop_test(tcase, test_a_needle_is_found_where_no_hot_token_is_in_view,
			    RIG_CPU_THREAD_IO, NR_RIG_KINDS);
	tcase_add_loop_test(tcase, test_the_mean_value_stands_in_for_what_is_skipped,
			    RIG_CPU_THREAD_IO, NR_RIG_KINDS);
	tcase_add_test(tcase, test_a_lower_tolerance_reads_a_superset);
	tcase_add_loop_test(tcase, test_quest_reads_the_pages_with_the_highest_bounds, 0,
			    NR_RIG_KINDS);
	rig_add_test(tcase, test_quest_with_a_budget_over_the_length_is_exact);
	tcase_add_loop_test(tcase, test_an_extreme_token_spoils_no_other_head_and_no_counter, 0,
			    2 * NR_RIG_KINDS);
}
