/* attention.c - one unit at a time against the reference. Each test runs as decode and as prefill.
 */
#include <math.h>

#include "tests/backend/cases.h"
#include "tests/backend/problem.h"

#define NR_SEEDS 6
#define SHAPES_PER_SEED 12
#define MAX_EDITED_SLOTS 768

static bool is_prefill;

static void use_prefill(void)
{
	is_prefill = true;
}

static uint64_t seed_of(int test, int index)
{
	return test_seed(100 * test + 50 * is_prefill + index);
}

static uint32_t random_nr_queries(bool edited, uint64_t *state)
{
	if (is_prefill)
		return edited ? PICK(state, 17, 17, 40) : PICK(state, 17, 33, 70);
	return PICK(state, 1, 1, 1, 2, 5);
}

static uint32_t random_group(bool edited, uint64_t *state)
{
	if (is_prefill)
		return PICK(state, 1, 3, 4);
	return PICK(state, 1, 2, 3, 4, 5, 6, 7, 8, edited ? 16 : MAX_GROUP);
}

/* A problem with the call that it is alone in. */
struct single {
	struct kvp_attn attn;
	struct problem *p;
};

/* Chooses what @spec leaves at 0. */
static void make_problem(struct single *s, struct spec spec, uint64_t *state)
{
	if (!spec.nr_queries)
		spec.nr_queries = random_nr_queries(spec.edited, state);
	if (!spec.nr_slots) {
		uint32_t most = spec.nr_queries * s->attn.group > 20 ? 150 :
				spec.edited			     ? MAX_EDITED_SLOTS :
								       1200;

		spec.nr_slots = spec.nr_queries + PICK(state, most, kvp_random_below(state, most),
						       kvp_random_below(state, most));
	}
	if (!spec.edited && !spec.format)
		spec.format = random_type(state);
	spec.on_device = random_on_device(state);
	s->p = problem_make(&s->attn, spec, state);
}

static void make_random(struct single *s, struct spec spec, uint64_t *state)
{
	struct kvp_layout layout = random_layout(state);

	s->attn = attn_make(layout, random_group(spec.edited, state), spec.edited, state);
	make_problem(s, spec, state);
}

static void single_free(struct single *s)
{
	problem_free(s->p);
	attn_free(&s->attn);
}

static void solve_and_check(struct single *s, uint64_t *state)
{
	solve(&s->p, 1, PICK(state, WHOLE, 30, 5), state);
	check(s->p);
	single_free(s);
}

START_TEST(test_output_and_mass_match_the_reference)
{
	uint64_t state = seed_of(0, _i);
	struct single s;

	for (int shape = 0; shape < effort((is_prefill ? 1 : 2) * SHAPES_PER_SEED); shape++) {
		make_random(&s, (struct spec){ 0 }, &state);
		solve_and_check(&s, &state);
	}
}
END_TEST

START_TEST(test_output_and_weights_match_the_reference_over_a_mixture_of_formats)
{
	uint64_t state = seed_of(1, _i);
	struct single s;

	for (int shape = 0; shape < effort(SHAPES_PER_SEED / (is_prefill ? 3 : 1)); shape++) {
		make_random(&s, (struct spec){ .edited = true }, &state);
		solve_and_check(&s, &state);
	}
}
END_TEST

/* Kernels have their fast paths at the sizes of real models. */
static void make_usual(struct single *s, uint32_t dim, bool edited, uint64_t *state)
{
	struct kvp_layout layout = kvp_layout_make(PICK(state, 16, 32, 32, 64), dim, dim);

	s->attn = attn_make(layout, PICK(state, 1, 4, 4, is_prefill ? 2 : 8), edited, state);
}

static const uint32_t sweep_dims[] = { 64, 128, 256, 72 };

START_TEST(test_every_format_matches_the_reference)
{
	uint64_t state = seed_of(2, _i);
	struct single s;

	for (uint32_t i = 0; i < NR_TYPES + NR_FORMATS; i++) {
		struct spec spec = { is_prefill ? 20 : 1, is_prefill ? 70 : 150, i >= NR_TYPES,
				     .format = nth_format(i < NR_TYPES ? i : i - NR_TYPES) };

		/* Prefill decodes a page once, whatever the size of a head. */
		if (is_prefill && i >= 2 * NR_TYPES && target.effort <= 1 &&
		    (i + _i) % ARRAY_SIZE(sweep_dims))
			continue;
		make_usual(&s, sweep_dims[_i], spec.edited, &state);
		make_problem(&s, spec, &state);
		solve_and_check(&s, &state);
	}
}
END_TEST

START_TEST(test_a_long_unit_matches_the_reference)
{
	const uint8_t formats[] = {
		KVP_FORMAT_F16, KVP_FORMAT_BF16,
		kvp_format_make(KVP_FORMAT_F16, KVP_CODE_INT4, KVP_CODE_INT4, KVP_SCHEME_ROTATED), 0
	};
	struct spec spec = { 1, 9000, _i >= 2, .format = formats[_i] };
	uint64_t state = seed_of(3, _i);
	struct single s;

	if (is_prefill) {
		spec.nr_queries = _i ? 24 : 300;
		spec.nr_slots = _i ? 4500 : 700;
	}
	if (target.effort > 1)
		spec.nr_slots *= 8;
	s.attn = attn_make(kvp_layout_make(32, is_prefill ? 32 : 128, is_prefill ? 32 : 128),
			   is_prefill ? 2 : 4, spec.edited, &state);
	s.attn.window = 0;
	make_problem(&s, spec, &state);
	s.p->unit.nr_lanes = target.ops->lanes(&s.attn, &s.p->unit, 8);
	require(is_prefill || s.p->unit.nr_lanes > 1);
	solve(&s.p, 1, _i % 2 ? 100 : WHOLE, &state);
	check(s.p);
	single_free(&s);
}
END_TEST

/* bf16 and f32 go far beyond f16's range. A sum of f16 values must not overflow on the way. */
START_TEST(test_large_numbers_lose_nothing)
{
	const enum kvp_format type = KVP_FORMAT_F32 + _i;
	const float gain = type == KVP_FORMAT_F16 ? 0x1p15f : 0x1p40f;
	const struct spec specs[] = {
		{ .format = type, .value_gain = gain },
		{ .format = type, .key_gain = type == KVP_FORMAT_F16 ? 0x1p8f : gain },
		{ .format = type, .key_gain = 1 / gain * 4 },
		{ .format = type },
	};
	uint64_t state = seed_of(4, _i);
	struct single s;

	for (size_t i = 0; i < ARRAY_SIZE(specs); i++) {
		make_usual(&s, PICK(&state, 64, 128), false, &state);
		s.attn.softcap = 0;
		/* Logits in the hundreds overflow unless the maximum is taken off. */
		if (i == ARRAY_SIZE(specs) - 1)
			s.attn.scale *= 100;
		make_problem(&s, specs[i], &state);
		solve_and_check(&s, &state);
	}
}
END_TEST

static void *copy_of(const struct buffer *buffer)
{
	return memcpy(test_alloc(buffer->len_bytes, 1), buffer->host, buffer->len_bytes);
}

/* A GPU promises this for decode only: a product's order of sums follows its shape. */
START_TEST(test_no_bit_depends_on_the_pieces_or_the_threads)
{
	uint64_t state = seed_of(5, _i);
	struct single s;

	for (int shape = 0; shape < effort(SHAPES_PER_SEED); shape++) {
		struct spec spec = { .nr_queries = target.is_cuda ? 1 : 0, .edited = _i };
		void *whole;

		make_random(&s, spec, &state);
		solve(&s.p, 1, WHOLE, &state);
		whole = copy_of(&s.p->output.buffer);
		solve(&s.p, 1, 4, &state);
		expect(!memcmp(whole, s.p->output.buffer.host, s.p->output.buffer.len_bytes));
		if (spec.edited) {
			size_t row_bytes =
				s.p->output.dim * kvp_format_bytes(s.p->output.host.format);

			/* Nor, in an edited table, on the other queries. */
			s.p->unit.nr_queries = 1;
			solve(&s.p, 1, 3, &state);
			for (uint32_t head = 0; head < s.attn.group; head++) {
				char *row = kvp_rows_at(s.p->output.host, 0, head).data;

				expect(!memcmp((char *)whole +
						       (row - (char *)s.p->output.buffer.host),
					       row, row_bytes));
			}
		}
		free(whole);
		single_free(&s);
	}
}
END_TEST

static bool output_is_nan(const struct problem *p, uint32_t query)
{
	float row[KVP_LAYOUT_MAX_DIM];

	tensor_read(&p->output, query, 0, row);
	return isnan(row[0]);
}

START_TEST(test_a_nan_reaches_the_queries_that_see_it_and_no_other)
{
	uint64_t state = seed_of(6, 0);
	struct single s;

	for (int shape = 0; shape < effort(SHAPES_PER_SEED); shape++) {
		size_t last_query, last_slot;

		make_random(&s, (struct spec){ 0 }, &state);
		last_query = s.p->unit.nr_queries - 1;
		last_slot = s.p->spec.nr_slots - 1;
		s.p->first_visible[last_query] = 0;
		if (shape % 2)
			s.p->table.keys[last_slot * s.attn.layout.key_dim] = NAN;
		else
			s.p->table.values[last_slot * s.attn.layout.value_dim] = NAN;
		table_store(s.p, s.p->unit.end_page - 1);
		solve(&s.p, 1, 100, &state);
		check_queries(s.p, 0, last_query);
		expect(output_is_nan(s.p, last_query));
		single_free(&s);
	}
}
END_TEST

START_TEST(test_a_nan_query_spoils_its_own_row_only)
{
	uint64_t state = seed_of(7, 0);
	struct single s;

	for (int shape = 0; shape < effort(SHAPES_PER_SEED / (is_prefill ? 3 : 1)); shape++) {
		size_t first_slot;

		make_random(&s, (struct spec){ .edited = true }, &state);
		memset(s.p->queries.host.data, POISON, kvp_format_bytes(s.p->queries.host.format));
		buffer_send(&s.p->queries.buffer);
		solve(&s.p, 1, 30, &state);
		first_slot = (size_t)s.p->unit.first_page * s.attn.layout.page_tokens;
		for (size_t slot = 0; slot < unit_slots(s.p); slot++) {
			if (query_sees(s.p, 0, first_slot + slot))
				expect(output_is_nan(s.p, 0));
			else if (s.p->unit.keeps_weights)
				expect(((float *)s.p->weights.host)[slot] == 0);
		}
		check_queries(s.p, 1, s.p->unit.nr_queries);
		single_free(&s);
	}
}
END_TEST

static void add_tests(struct group *group)
{
	add_loop_test(group, test_output_and_mass_match_the_reference, NR_SEEDS);
	add_loop_test(group, test_output_and_weights_match_the_reference_over_a_mixture_of_formats,
		      NR_SEEDS);
	add_loop_test(group, test_every_format_matches_the_reference, ARRAY_SIZE(sweep_dims));
	add_loop_test(group, test_a_long_unit_matches_the_reference, 4);
	add_loop_test(group, test_large_numbers_lose_nothing, NR_TYPES);
	add_loop_test(group, test_no_bit_depends_on_the_pieces_or_the_threads, 2);
	add_test(group, test_a_nan_reaches_the_queries_that_see_it_and_no_other);
	add_test(group, test_a_nan_query_spoils_its_own_row_only);
}

void add_decode_tests(struct group *group)
{
	add_tests(group);
}

void add_prefill_tests(struct group *group)
{
	if (group->tcase)
		tcase_add_checked_fixture(group->tcase, use_prefill, NULL);
	add_tests(group);
}
