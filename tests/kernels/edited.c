/*
 * edited.c - attention over tables that a lossy policy has edited, against the
 * reference over their decoded tokens.
 */
#include <math.h>

#include "kernels/floats.h"
#include "tests/kernels/support.h"
#include "tests/support/reference.h"

#define NR_SEEDS 6
#define SHAPES_PER_SEED 12
#define MAX_PAGES 20
#define MAX_SLOTS 768
#define MAX_ROWS 64
#define NR_SCHEMES 3

struct problem {
	struct kvp_attn attn;
	struct kvp_attn_unit unit;
	struct kvp_attn_piece table;
	struct kvp_scales *scales[NR_SCHEMES];
	struct kvp_page_ref refs[MAX_PAGES];
	struct kvp_page_extra extras[MAX_PAGES];
	struct tokens decoded[MAX_PAGES];
	uint32_t positions[MAX_SLOTS];
	uint32_t shifts[MAX_SLOTS];
	uint32_t first_visible[MAX_ROWS];
	float log_sum_exp[MAX_ROWS];
};

static uint8_t random_format(uint64_t *state)
{
	enum kvp_code keys = kvp_random_below(state, KVP_NR_CODES);
	enum kvp_code values = PICK(state, keys, kvp_random_below(state, KVP_NR_CODES));
	enum kvp_format type = 1 + kvp_random_below(state, 3);

	return kvp_format_make(type, keys, values, kvp_random_below(state, NR_SCHEMES));
}

/* Holes and the slots past the end hold NaN or infinity. */
static void build_page(struct problem *p, uint32_t page, uint8_t format,
		       const struct tokens *sample, uint64_t *state)
{
	const struct kvp_layout layout = p->attn.layout;
	uint32_t size = layout.page_tokens, hole_eighths = PICK(state, 0, 0, 1, 4, 8);
	uint32_t count = PICK(state, size, size, size, kvp_random_below(state, size));
	uint32_t position = kvp_random_below(state, 400);
	uint32_t shift = PICK(state, 0, 0, 70, 5000, (1u << 30) - 1);
	struct kvp_scales *scales = p->scales[kvp_format_scheme(format)];
	struct tokens tokens = tokens_make(layout);
	struct kvp_coded_page coded;

	for (uint32_t slot = 0; slot < size; slot++) {
		bool hole = slot >= count || kvp_random_below(state, 8) < hole_eighths;
		uint32_t source = kvp_random_below(state, size);
		float factor = !hole	? 0.5f + (float)kvp_random_unit(state) :
			       slot % 2 ? NAN :
					  INFINITY;

		kvp_floats_scale(tokens.keys + slot * layout.key_dim,
				 sample->keys + source * layout.key_dim, factor, layout.key_dim);
		kvp_floats_scale(tokens.values + slot * layout.value_dim,
				 sample->values + source * layout.value_dim, factor,
				 layout.value_dim);
		p->positions[page * size + slot] = slot < count ? position | hole * KVP_HOLE : 0;
		p->shifts[page * size + slot] = slot < count ? shift : UINT32_MAX;
		p->extras[page].nr_holes += hole && slot < count;
		position += 1 + kvp_random_below(state, 3);
		shift = kvp_excess(shift, kvp_random_below(state, 6));
	}
	coded = tokens_encode(&tokens, format, scales, NULL);
	p->refs[page] = (struct kvp_page_ref){ coded.data, UINT32_MAX, count, .format = format };
	p->extras[page].scales = coded.scales ? scales : NULL;
	p->decoded[page] = tokens_decode(layout, coded);
	tokens_free(&tokens);
}

static void build_table(struct problem *p, uint64_t *state)
{
	struct tokens sample = tokens_random(p->attn.layout, state);
	uint8_t format = random_format(state);

	for (int scheme = 0; scheme < NR_SCHEMES; scheme++)
		p->scales[scheme] = tokens_fit(&sample, scheme, NULL);
	for (uint32_t page = 0; page < p->unit.end_page; page++) {
		format = PICK(state, format, random_format(state));
		build_page(p, page, format, &sample, state);
	}
	p->table = (struct kvp_attn_piece){ &p->unit, p->refs, .extras = p->extras,
					    .positions = p->positions,
					    .shifts = p->attn.rope ? p->shifts : NULL };
	tokens_free(&sample);
}

static struct kvp_rope *random_rope(uint32_t key_dim, uint64_t *state)
{
	uint32_t nr_pairs = key_dim / PICK(state, 2, 2, 5);
	struct kvp_rope *rope = test_alloc(kvp_rope_bytes(nr_pairs) - 1, 1);
	float *frequencies = random_floats(state, nr_pairs, 1, KVP_FORMAT_F32);

	kvp_rope_init(rope, frequencies, nr_pairs, kvp_random_below(state, 2));
	free(frequencies);
	return rope;
}

static struct problem *problem_make(uint64_t *state)
{
	struct problem *p = test_alloc(0, sizeof(*p));
	struct kvp_layout layout = random_layout(state);
	uint32_t nr_queries = PICK(state, 1, 1, 1, 2, 5, 17);
	uint32_t group = nr_queries > 5 ? 3 : 1 + kvp_random_below(state, 8);
	uint32_t max_pages =
		kvp_min(nr_queries > 5 ? 4 : MAX_PAGES, MAX_SLOTS / layout.page_tokens);
	struct kvp_attn_unit *unit = &p->unit;

	p->attn = (struct kvp_attn){ layout, group, .scale = 1 / sqrtf((float)layout.key_dim) };
	p->attn.window = PICK(state, 0, 0, 1 + kvp_random_below(state, 400));
	p->attn.softcap = (float)PICK(state, 0, 0, 0, 2);
	p->attn.rope = kvp_random_below(state, 3) ? NULL : random_rope(layout.key_dim, state);
	unit->nr_queries = nr_queries;
	unit->position = 100 + kvp_random_below(state, 600);
	unit->queries =
		(struct kvp_rows){ random_floats(state, nr_queries * group * layout.key_dim, 3,
						 KVP_FORMAT_F32),
				   group * layout.key_dim, layout.key_dim, KVP_FORMAT_F32, false };
	unit->output = (struct kvp_rows){ test_alloc(nr_queries * group * layout.value_dim, 4),
					  group * layout.value_dim, layout.value_dim,
					  KVP_FORMAT_F32, false };
	if (!kvp_random_below(state, 4)) {
		for (uint32_t q = 0; q < nr_queries; q++)
			p->first_visible[q] = kvp_random_below(state, 500);
		unit->first_visible = p->first_visible;
	}
	unit->log_sum_exp = p->log_sum_exp;
	unit->log_sum_exp_pitch = group;
	unit->keeps_weights = kvp_random_below(state, 4);
	unit->end_page = PICK(state, max_pages, 1 + kvp_random_below(state, max_pages));
	unit->first_page = PICK(state, 0, 0, 1);
	unit->nr_lanes = kvp_attn_lanes(&p->attn, unit, PICK(state, 1, 2));
	unit->state = aligned_alloc(64, kvp_attn_state_bytes(&p->attn, unit));
	build_table(p, state);
	return p;
}

static void problem_free(struct problem *p)
{
	for (uint32_t page = 0; page < p->unit.end_page; page++) {
		free(p->refs[page].data);
		tokens_free(&p->decoded[page]);
	}
	for (int scheme = 0; scheme < NR_SCHEMES; scheme++)
		free(p->scales[scheme]);
	free((void *)p->attn.rope);
	free(p->unit.queries.data);
	free(p->unit.output.data);
	free(p->unit.state);
	free(p);
}

/* The tokens that one query sees, one after another, and their slots in the unit. */
struct visible {
	struct tokens tokens;
	uint32_t count;
	uint32_t slots[MAX_SLOTS];
};

static void gather(const struct problem *p, uint32_t query, struct visible *out)
{
	const struct kvp_layout layout = p->attn.layout;
	uint32_t first = kvp_attn_first_visible(&p->attn, &p->unit, query);
	uint32_t first_slot = p->unit.first_page * layout.page_tokens;

	out->tokens = tokens_make(kvp_layout_make(MAX_SLOTS, layout.key_dim, layout.value_dim));
	out->count = 0;
	for (uint32_t i = first_slot; i < p->unit.end_page * layout.page_tokens; i++) {
		uint32_t page = i / layout.page_tokens, slot = i % layout.page_tokens;
		float *key = out->tokens.keys + out->count * layout.key_dim;

		if (slot >= p->refs[page].nr_tokens || p->positions[i] < first ||
		    p->positions[i] > p->unit.position + query)
			continue;
		memcpy(key, p->decoded[page].keys + slot * layout.key_dim,
		       layout.key_dim * sizeof(float));
		memcpy(out->tokens.values + out->count * layout.value_dim,
		       p->decoded[page].values + slot * layout.value_dim,
		       layout.value_dim * sizeof(float));
		if (p->attn.rope)
			kvp_rope_shift(p->attn.rope, key, p->shifts[i]);
		out->slots[out->count++] = i - first_slot;
	}
}

static size_t unit_slots(const struct problem *p)
{
	return (p->unit.end_page - p->unit.first_page) * p->attn.layout.page_tokens;
}

static void check_weights(const struct problem *p, const float *weights,
			  const struct visible *visible, const double *mass)
{
	for (uint32_t slot = 0, i = 0; slot < unit_slots(p); slot++) {
		double expected = i < visible->count && visible->slots[i] == slot ? mass[i++] : 0;

		require_msg(fabs(weights[slot] - expected) <= 1e-3 * expected,
			    "slot %u has weight %g, expected %g", slot, weights[slot], expected);
	}
}

static void check_query(const struct problem *p, uint32_t query)
{
	const struct kvp_attn_unit *unit = &p->unit;
	struct visible visible;

	gather(p, query, &visible);
	for (uint32_t head = 0; head < p->attn.group; head++) {
		double mass[MAX_SLOTS] = { 0 };
		struct reference_row row = {
			.query = kvp_rows_at(unit->queries, query, head).data,
			.keys = visible.tokens.keys,
			.values = visible.tokens.values,
			.key_dim = p->attn.layout.key_dim,
			.value_dim = p->attn.layout.value_dim,
			.end = visible.count,
			.scale = p->attn.scale,
			.softcap = p->attn.softcap,
			.slack = 1e-3,
		};

		reference_check_row(&row, kvp_rows_at(unit->output, query, head).data,
				    KVP_FORMAT_F32, p->log_sum_exp[query * p->attn.group + head],
				    mass);
		if (unit->keeps_weights)
			check_weights(
				p, kvp_attn_weights(&p->attn, unit, query) + head * unit_slots(p),
				&visible, mass);
	}
	tokens_free(&visible.tokens);
}

START_TEST(test_output_and_weights_match_the_reference_over_the_decoded_tokens)
{
	uint64_t state = _i;

	for (int shape = 0; shape < SHAPES_PER_SEED; shape++) {
		struct problem *p = problem_make(&state);

		solve_in_pieces(&p->attn, &p->table, 2, 30, &state);
		for (uint32_t query = 0; query < p->unit.nr_queries; query++)
			check_query(p, query);
		problem_free(p);
	}
}
END_TEST

START_TEST(test_no_bit_depends_on_the_pieces_or_the_other_queries)
{
	uint64_t state = 1000;

	for (int shape = 0; shape < SHAPES_PER_SEED; shape++) {
		struct problem *p = problem_make(&state);
		size_t bytes = p->unit.output.token_stride * sizeof(float);
		void *together = test_alloc(bytes, 1);

		solve_in_pieces(&p->attn, &p->table, 1, UINT32_MAX, &state);
		memcpy(together, p->unit.output.data, bytes);
		memset(p->unit.output.data, 0, bytes);
		p->unit.nr_queries = 1;
		solve_in_pieces(&p->attn, &p->table, 2, 3, &state);
		require(!memcmp(together, p->unit.output.data, bytes));
		free(together);
		problem_free(p);
	}
}
END_TEST

START_TEST(test_a_nan_query_spoils_its_own_row_only)
{
	uint64_t state = 2000;

	for (int shape = 0; shape < SHAPES_PER_SEED; shape++) {
		struct problem *p = problem_make(&state);
		struct visible visible;
		size_t nr_nans = 0;

		*(float *)p->unit.queries.data = NAN;
		solve_in_pieces(&p->attn, &p->table, 1, 30, &state);
		gather(p, 0, &visible);
		require(!visible.count || isnan(*(float *)p->unit.output.data));
		for (size_t slot = 0; p->unit.keeps_weights && slot < unit_slots(p); slot++)
			nr_nans += kvp_attn_weights(&p->attn, &p->unit, 0)[slot] != 0;
		require(nr_nans <= visible.count);
		for (uint32_t query = 1; query < p->unit.nr_queries; query++)
			check_query(p, query);
		tokens_free(&visible.tokens);
		problem_free(p);
	}
}
END_TEST

static void add_tests(TCase *tcase)
{
	tcase_add_loop_test(tcase,
			    test_output_and_weights_match_the_reference_over_the_decoded_tokens, 0,
			    NR_SEEDS);
	tcase_add_test(tcase, test_no_bit_depends_on_the_pieces_or_the_other_queries);
	tcase_add_test(tcase, test_a_nan_query_spoils_its_own_row_only);
}

Suite *kvp_edited_suite(void)
{
	return suite_for_each_kernel("edited", add_tests, NR_SEEDS + 2);
}
