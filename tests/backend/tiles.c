/* tiles.c - prefills that a device cuts into tiles, or runs for several heads at once. */
#include <math.h>

#include "tests/backend/cases.h"
#include "tests/backend/problem.h"

#define MAX_HEADS 18
#define NR_QUERIES 67

static struct kvp_attn small_attn(bool edited, uint64_t *state)
{
	struct kvp_layout layout =
		kvp_layout_make(PICK(state, 16, 32, 48), PICK(state, 16, 20), PICK(state, 16, 40));

	return attn_make(layout, 2, edited, state);
}

/* With queries of the pages' type, as an engine has them, and no first_visible. */
static struct problem *usual_problem(const struct kvp_attn *attn, struct spec spec, uint64_t *state)
{
	for (;;) {
		struct problem *p = problem_make(attn, spec, state);

		if (p->unit.queries.format == p->unit.type && !p->unit.first_visible)
			return p;
		problem_free(p);
	}
}

/* Has the shapes and options that @seed gives, but queries and tokens of its own. */
static struct problem *head_make(const struct kvp_attn *attn, struct spec spec, uint64_t seed,
				 uint64_t *state)
{
	struct problem *p = usual_problem(attn, spec, &seed);
	float *queries =
		random_floats(state, (size_t)spec.nr_queries * attn->group * attn->layout.key_dim,
			      2, KVP_FORMAT_F32);

	tensor_fill(&p->queries, queries);
	free(queries);
	for (uint32_t page = 0; page < p->table.nr_pages; page++)
		table_renew(p, page, state);
	return p;
}

START_TEST(test_the_heads_of_an_item_match_the_reference)
{
	uint64_t state = test_seed(_i), seed = kvp_random(&state);
	const bool edited = _i % 2;
	const uint32_t nr_heads = _i ? 4 : MAX_HEADS;
	struct kvp_attn attn = small_attn(edited, &state);
	struct spec spec = { NR_QUERIES, _i ? 330 : 90, edited,
			     edited ? 0 : KVP_FORMAT_BF16 - _i / 2,
			     .on_device = random_on_device(&state) };
	struct problem *heads[MAX_HEADS];

	if (edited)
		attn.window = 0;
	for (uint32_t i = 0; i < nr_heads; i++) {
		heads[i] = head_make(&attn, spec, seed, &state);
		/* A policy leaves the heads at different lengths. */
		heads[i]->unit.end_page -= edited ? i : 0;
	}
	solve(heads, nr_heads, _i < 4 ? WHOLE : 6, &state);
	for (uint32_t i = 0; i < nr_heads; i++) {
		check(heads[i]);
		problem_free(heads[i]);
	}
	attn_free(&attn);
}
END_TEST

/* Page mass alone, token mass too, and a window that hides whole tiles from some rows. */
START_TEST(test_long_tiles_match_the_reference_however_they_arrive)
{
	uint64_t state = test_seed(10 + _i);
	struct kvp_attn attn = small_attn(false, &state);
	struct spec spec = { NR_QUERIES, 2100, false, .format = KVP_FORMAT_F32 + _i };
	struct problem *p = NULL;
	const struct buffer *output;
	void *whole;

	attn.window = _i == 2 ? 40 + attn.layout.page_tokens : 0;
	do {
		if (p)
			problem_free(p);
		p = usual_problem(&attn, spec, &state);
	} while (!p->unit.page_mass || !p->unit.token_mass != (_i == 1));
	output = &p->output.buffer;
	solve(&p, 1, WHOLE, &state);
	whole = memcpy(test_alloc(output->len_bytes, 1), output->host, output->len_bytes);
	solve(&p, 1, 40, &state);
	check(p);
	expect(!memcmp(whole, output->host, output->len_bytes));
	free(whole);
	problem_free(p);
}
END_TEST

/* Rows and tiles are skipped by arithmetic, so the borders must meet at every offset. */
START_TEST(test_no_row_misses_the_edge_of_a_tile)
{
	uint64_t state = test_seed(20 + _i);
	const bool edited = _i;
	const uint32_t nr_queries = 16, first_position = edited ? 7 : 0;
	struct kvp_attn attn = attn_make(kvp_layout_make(16, 16, 16), 2, edited, &state);

	for (uint32_t end = 46; end < 52; end++) {
		struct spec spec = { nr_queries, end, edited, .format = KVP_FORMAT_F32 };
		struct problem *p;

		attn.window = edited ? 0 : 2;
		p = usual_problem(&attn, spec, &state);
		p->unit.first_page = 0;
		for (uint32_t slot = 0; edited && slot < unit_slots(p); slot++)
			p->table.positions[slot] =
				(p->table.positions[slot] & KVP_HOLE) | (first_position + slot);
		p->unit.position = first_position + end - nr_queries;
		p->unit.end_slot = edited ? end : 0;
		solve(&p, 1, WHOLE, &state);
		check(p);
		problem_free(p);
	}
	attn_free(&attn);
}
END_TEST

START_TEST(test_an_infinite_value_spoils_one_channel_of_the_rows_that_see_it)
{
	const uint32_t nr_slots = 300, window = 9, first = 20, channel = 33;
	uint64_t state = test_seed(30 + _i);
	struct kvp_attn attn = attn_make(kvp_layout_make(32, 16, 40), 2, false, &state);
	struct spec spec = { NR_QUERIES, nr_slots, false, .format = KVP_FORMAT_F32 + _i };
	const size_t slot = nr_slots - NR_QUERIES + first;
	struct problem *p;

	attn.window = window;
	p = usual_problem(&attn, spec, &state);
	p->table.values[slot * attn.layout.value_dim + channel] = INFINITY;
	table_store(p, slot / attn.layout.page_tokens);
	solve(&p, 1, 3, &state);
	check_queries(p, 0, first);
	check_queries(p, first + window, NR_QUERIES);
	for (uint32_t query = first; query < first + window; query++) {
		float row[KVP_LAYOUT_MAX_DIM];

		tensor_read(&p->output, query, 1, row);
		for (uint32_t c = 0; c < attn.layout.value_dim; c++)
			expect(!isfinite(row[c]) == (c == channel));
	}
	problem_free(p);
}
END_TEST

/* As a code may decode to. Rounded to the table's type, it would be infinite. */
START_TEST(test_a_value_just_beyond_f16_stays_finite)
{
	uint64_t state = test_seed(40);
	struct kvp_attn attn = small_attn(false, &state);
	struct spec spec = { NR_QUERIES, 100, false, .format = KVP_FORMAT_F32 };
	struct problem *p = problem_make(&attn, spec, &state);

	while (p->unit.queries.format != KVP_FORMAT_F16 ||
	       p->unit.output.format != KVP_FORMAT_F32) {
		problem_free(p);
		p = problem_make(&attn, spec, &state);
	}
	p->unit.type = KVP_FORMAT_F16;
	p->unit.first_visible = NULL;
	memset(p->first_visible, 0, NR_QUERIES * sizeof(*p->first_visible));
	p->spec.value_gain = p->table.values[(size_t)60 * attn.layout.value_dim] = 65521;
	table_store(p, 60 / attn.layout.page_tokens);
	solve(&p, 1, WHOLE, &state);
	check(p);
	problem_free(p);
}
END_TEST

void add_tile_tests(struct group *group)
{
	add_loop_test(group, test_the_heads_of_an_item_match_the_reference, 2 * NR_TYPES);
	add_loop_test(group, test_long_tiles_match_the_reference_however_they_arrive, NR_TYPES);
	add_loop_test(group, test_no_row_misses_the_edge_of_a_tile, 2);
	add_loop_test(group, test_an_infinite_value_spoils_one_channel_of_the_rows_that_see_it,
		      NR_TYPES);
	add_test(group, test_a_value_just_beyond_f16_stays_finite);
}
