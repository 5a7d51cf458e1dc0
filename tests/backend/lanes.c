/* lanes.c - what a decode meets seldom: unusual splits, crowded calls and extreme numbers. */
#include <math.h>
#include <stdio.h>

#include "kernels/floats.h"
#include "tests/backend/cases.h"
#include "tests/backend/problem.h"

#define LONG_PAGES 70

static struct kvp_attn plain_attn(uint32_t page_tokens, uint32_t dim, uint32_t group)
{
	return (struct kvp_attn){ kvp_layout_make(page_tokens, dim, dim), group,
				  .scale = 1 / sqrtf((float)dim) };
}

/* One whose queries see every token before them, and have no sinks. */
static struct problem *open_problem(const struct kvp_attn *attn, struct spec spec, uint64_t *state)
{
	struct problem *p = problem_make(attn, spec, state);

	p->unit.first_page = 0;
	p->unit.first_visible = NULL;
	p->unit.sink_logits = NULL;
	memset(p->first_visible, 0, spec.nr_queries * sizeof(*p->first_visible));
	return p;
}

/* All that the last solve wrote, end to end. */
static char *results_of(const struct problem *p, size_t *len_bytes)
{
	const struct buffer *buffers[] = { &p->output.buffer, &p->log_sum_exp, &p->weights,
					   &p->page_mass, &p->token_mass };
	char *results;
	FILE *stream = open_memstream(&results, len_bytes);

	require(stream);
	for (size_t i = 0; i < ARRAY_SIZE(buffers); i++)
		if (buffers[i]->host)
			require(fwrite(buffers[i]->host, buffers[i]->len_bytes, 1, stream) == 1);
	require(!fclose(stream));
	return results;
}

static void check_every_cut(struct problem *p, uint64_t *state)
{
	size_t len_bytes;
	char *whole, *cut;

	solve(&p, 1, WHOLE, state);
	check(p);
	whole = results_of(p, &len_bytes);
	solve(&p, 1, 3, state);
	cut = results_of(p, &len_bytes);
	expect(!memcmp(whole, cut, len_bytes));
	free(whole);
	free(cut);
}

/* One lane outlasts a GPU's window of entries, and one for each page a pass of its merge. */
START_TEST(test_any_number_of_lanes_gives_results_that_no_cut_changes)
{
	const uint32_t counts[] = { 1, 3, LONG_PAGES };
	uint64_t state = test_seed(_i);
	struct kvp_attn attn = plain_attn(16, 24, _i % 2 ? 2 : 5);
	struct spec spec = { 1, 16 * LONG_PAGES - 3, _i % 2,
			     .format = _i % 2 ? 0 : KVP_FORMAT_F16 };
	struct problem *p = open_problem(&attn, spec, &state);
	uint32_t most =
		target.is_cuda ? LONG_PAGES : target.ops->lanes(&attn, &p->unit, LONG_PAGES);

	p->unit.keeps_weights = spec.edited;
	p->unit.nr_lanes = kvp_min(counts[_i / 2], most);
	check_every_cut(p, &state);
	problem_free(p);
}
END_TEST

START_TEST(test_each_width_takes_a_mixture_for_one_query_or_several)
{
	const uint32_t dims[] = { 64, 128, 256, 200 };
	uint64_t state = test_seed(10 + _i);
	uint32_t dim = dims[_i / 2];
	struct kvp_attn attn = attn_make(kvp_layout_make(32, dim, dim), 3, true, &state);
	struct problem *p;

	attn.window = 0;
	p = open_problem(&attn, (struct spec){ 1 + _i % 2, 32 * 10, .edited = true }, &state);
	p->unit.nr_lanes = 1;
	solve(&p, 1, 6, &state);
	check(p);
	problem_free(p);
	attn_free(&attn);
}
END_TEST

/* As when a small budget cuts a speculative step, whose lanes stay as they were. */
START_TEST(test_no_bit_of_a_query_depends_on_those_that_follow_it)
{
	uint64_t state = test_seed(60 + _i);
	struct kvp_attn attn = plain_attn(16, 40, 2);
	struct spec spec = { 4, 300, .format = KVP_FORMAT_F32 + _i };
	struct problem *p = open_problem(&attn, spec, &state);
	float together[2][KVP_LAYOUT_MAX_DIM] = { 0 }, apart[2][KVP_LAYOUT_MAX_DIM] = { 0 };

	while (p->output.host.format != KVP_FORMAT_F32) {
		problem_free(p);
		p = open_problem(&attn, spec, &state);
	}
	p->unit.token_mass = NULL;
	solve(&p, 1, WHOLE, &state);
	for (uint32_t head = 0; head < attn.group; head++)
		tensor_read(&p->output, 1, head, together[head]);
	p->unit.nr_queries = 2;
	solve(&p, 1, WHOLE, &state);
	for (uint32_t head = 0; head < attn.group; head++) {
		tensor_read(&p->output, 1, head, apart[head]);
		for (uint32_t c = 0; c < attn.layout.value_dim; c++)
			expect(together[head][c] == apart[head][c]);
	}
	problem_free(p);
}
END_TEST

START_TEST(test_a_call_takes_more_decodes_than_one_launch)
{
	uint64_t state = test_seed(20);
	struct kvp_attn attn = plain_attn(16, 16, 1);
	struct problem *problems[MAX_BATCH];

	for (uint32_t i = 0; i < MAX_BATCH; i++)
		problems[i] = problem_make(
			&attn, (struct spec){ 1, 1 + i % 20, .format = KVP_FORMAT_BF16 }, &state);
	solve(problems, MAX_BATCH, WHOLE, &state);
	for (uint32_t i = 0; i < MAX_BATCH; i++) {
		check(problems[i]);
		problem_free(problems[i]);
	}
}
END_TEST

/* A GPU multiplies it by two parts of each weight. Neither may be 0 or negative. */
START_TEST(test_an_infinite_value_reaches_its_own_channel_of_the_queries_that_see_it)
{
	uint64_t state = test_seed(30 + _i);
	struct kvp_attn attn = plain_attn(16, 64, 4);
	struct spec spec = { 2, 40, .format = KVP_FORMAT_F32 + _i };
	struct problem *p = open_problem(&attn, spec, &state);
	float row[KVP_LAYOUT_MAX_DIM];

	/* Some of these have the largest weight of a row, and some a very small one. */
	attn.scale *= 8;
	for (size_t slot = 0; slot < spec.nr_slots; slot++)
		p->table.values[slot * 64 + slot] = slot % 2 ? -INFINITY : INFINITY;
	for (uint32_t page = 0; page < p->unit.end_page; page++)
		table_store(p, page);
	solve(&p, 1, WHOLE, &state);
	for (uint32_t i = 0; i < spec.nr_queries * attn.group; i++) {
		uint32_t query = i / attn.group;

		tensor_read(&p->output, query, i % attn.group, row);
		for (uint32_t c = 0; c < 64; c++)
			expect_msg(c > p->unit.position + query ?
					   isfinite(row[c]) :
					   row[c] == (c % 2 ? -INFINITY : INFINITY),
				   "row %u has %g in channel %u", i, row[c], c);
	}
	problem_free(p);
}
END_TEST

START_TEST(test_a_key_that_scores_minus_infinity_gets_no_weight)
{
	uint64_t state = test_seed(40 + _i);
	struct kvp_attn attn = plain_attn(16, 64, 1);
	struct spec spec = { 1, 40, .format = KVP_FORMAT_F32 + _i };
	struct problem *p = open_problem(&attn, spec, &state);
	float query[KVP_LAYOUT_MAX_DIM];

	tensor_read(&p->queries, 0, 0, query);
	for (size_t slot = 0; slot < 20; slot++)
		p->table.keys[slot * 64 + slot] = copysignf(INFINITY, -query[slot]);
	table_store(p, 0);
	table_store(p, 1);
	solve(&p, 1, WHOLE, &state);
	p->first_visible[0] = 20;
	check(p);
	problem_free(p);
}
END_TEST

/* Tokens far larger than their scales expected. A weight times such a step may be near f16's end.
 */
START_TEST(test_large_steps_lose_nothing)
{
	const enum kvp_code code = KVP_CODE_INT8 + _i;
	const float gain = 0x1p12f;
	uint64_t state = test_seed(50 + _i);
	struct kvp_attn attn = plain_attn(32, 64, 4);
	struct spec spec = { 1, 160, true,
			     .format = kvp_format_make(KVP_FORMAT_F16, code, code,
						       KVP_SCHEME_ROTATED) };
	struct problem *p = open_problem(&attn, spec, &state);
	float *values = p->table.sample.values;

	kvp_floats_scale(values, values, gain, (size_t)32 * 64);
	for (uint32_t page = 0; page < p->unit.end_page; page += 2)
		table_renew(p, page, &state);
	p->spec.value_gain = gain;
	solve(&p, 1, WHOLE, &state);
	check(p);
	problem_free(p);
}
END_TEST

void add_lane_tests(struct group *group)
{
	add_loop_test(group, test_any_number_of_lanes_gives_results_that_no_cut_changes, 6);
	add_loop_test(group, test_each_width_takes_a_mixture_for_one_query_or_several, 8);
	add_loop_test(group, test_no_bit_of_a_query_depends_on_those_that_follow_it, NR_TYPES);
	add_test(group, test_a_call_takes_more_decodes_than_one_launch);
	add_loop_test(group,
		      test_an_infinite_value_reaches_its_own_channel_of_the_queries_that_see_it,
		      NR_TYPES);
	add_loop_test(group, test_a_key_that_scores_minus_infinity_gets_no_weight, NR_TYPES);
	add_loop_test(group, test_large_steps_lose_nothing, KVP_NR_CODES - 1);
}
