/* attention.c - both kernels against the reference, on seeded random shapes. */
#include <math.h>

#include "tests/kernels/support.h"
#include "tests/support/reference.h"

#define NR_SEEDS 12
#define SHAPES_PER_SEED 20

struct problem {
	struct kvp_attn attn;
	struct kvp_attn_unit unit;
	enum kvp_format format;
	uint32_t nr_tokens;
	float *keys;
	float *values;
	float *queries;
	uint32_t *first_visible;
	float sink_logits[80];
	struct kvp_page_ref *refs;
};

/* Slots past the last token hold NaN, as they may after a truncation. */
static void build_pages(struct problem *p)
{
	const struct kvp_layout *layout = &p->attn.layout;
	size_t page_bytes = kvp_page_bytes(layout, p->format);
	float nans[KVP_LAYOUT_MAX_DIM];

	memset(nans, 0xff, sizeof(nans));
	p->refs = test_alloc(p->unit.end_page, sizeof(*p->refs));
	for (uint32_t i = 0; i < p->unit.end_page; i++) {
		size_t first = (size_t)i * layout->page_tokens;
		struct kvp_page_io io = {
			.page = test_alloc(page_bytes - 1, 1),
			.format = p->format,
			.nr_slots = kvp_min(layout->page_tokens, p->nr_tokens - first),
			.keys = { p->keys + first * layout->key_dim, layout->key_dim, 0,
				  KVP_FORMAT_F32 },
			.values = { p->values + first * layout->value_dim, layout->value_dim, 0,
				    KVP_FORMAT_F32 },
		};

		kvp_page_store(layout, &io);
		p->refs[i] =
			(struct kvp_page_ref){ io.page, first, io.nr_slots, .format = p->format };
		io.first_slot = io.nr_slots;
		io.nr_slots = layout->page_tokens - io.nr_slots;
		io.keys = io.values = (struct kvp_rows){ nans, 0, 0, KVP_FORMAT_F32, false };
		kvp_page_store(layout, &io);
	}
}

static void choose_shape(struct problem *p, uint64_t *state)
{
	struct kvp_layout layout = random_layout(state);
	uint32_t nr_queries = PICK(state, 1, 1, 1, 2, 5, 33, 70);

	p->format = 1 + kvp_random_below(state, 3);
	p->attn = (struct kvp_attn){
		.layout = layout,
		.group = nr_queries > 5 ? PICK(state, 1, 3, 4) :
					  PICK(state, 1, 2, 3, 4, 5, 7, 8, 71),
		.window = PICK(state, 0, 0, 0, 1, 32, 1 + kvp_random_below(state, 300)),
		.scale = (float)PICK(state, 1, 1, 4) / sqrtf((float)layout.key_dim),
		.softcap = (float)PICK(state, 0, 0, 0, 2, 50),
	};
	p->nr_tokens =
		nr_queries + kvp_random_below(state, nr_queries * p->attn.group > 20 ? 150 : 1200);
	p->unit = (struct kvp_attn_unit){
		.nr_queries = nr_queries,
		.position = p->nr_tokens - nr_queries,
		.end_page = kvp_div_up(p->nr_tokens, p->attn.layout.page_tokens),
		.log_sum_exp_pitch = p->attn.group,
	};
}

static void problem_init(struct problem *p, uint64_t *state)
{
	struct kvp_attn_unit *unit = &p->unit;
	uint32_t key_dim, value_dim, group;

	choose_shape(p, state);
	key_dim = p->attn.layout.key_dim;
	value_dim = p->attn.layout.value_dim;
	group = p->attn.group;
	p->keys = random_floats(state, (size_t)p->nr_tokens * key_dim, 1.5f, p->format);
	p->values = random_floats(state, (size_t)p->nr_tokens * value_dim, 1.5f, p->format);
	p->queries = random_floats(state, (size_t)unit->nr_queries * group * key_dim, 2, p->format);
	p->first_visible = test_alloc(unit->nr_queries, sizeof(*p->first_visible));
	if (!kvp_random_below(state, 4)) {
		/* Some lie beyond the query, which then sees nothing. */
		for (uint32_t q = 0; q < unit->nr_queries; q++)
			p->first_visible[q] = kvp_random_below(state, p->nr_tokens + 1);
		unit->first_visible = p->first_visible;
	}
	if (!kvp_random_below(state, 4)) {
		reference_fill(p->sink_logits, group, kvp_random(state), 6, KVP_FORMAT_F32);
		unit->sink_logits = p->sink_logits;
	}
	unit->queries =
		(struct kvp_rows){ test_alloc((size_t)unit->nr_queries * group * key_dim, 4),
				   (int64_t)group * key_dim, key_dim,
				   PICK(state, KVP_FORMAT_F32, p->format), false };
	kvp_convert(unit->queries.data, unit->queries.format, p->queries, KVP_FORMAT_F32,
		    (size_t)unit->nr_queries * group * key_dim);
	unit->output =
		(struct kvp_rows){ test_alloc((size_t)unit->nr_queries * group * value_dim, 4),
				   (int64_t)group * value_dim, value_dim,
				   PICK(state, KVP_FORMAT_F32, KVP_FORMAT_F32, p->format), false };
	unit->log_sum_exp = test_alloc((size_t)unit->nr_queries * group, sizeof(float));
	if (kvp_random_below(state, 2))
		unit->page_mass = test_alloc(unit->end_page - 1, sizeof(float));
	if (kvp_random_below(state, 2))
		unit->token_mass = test_alloc(p->nr_tokens - 1, sizeof(float));
	unit->nr_lanes = kvp_attn_lanes(&p->attn, unit, PICK(state, 1, 2, 3, 8));
	unit->state = aligned_alloc(64, kvp_attn_state_bytes(&p->attn, unit));
	build_pages(p);
}

static void problem_destroy(struct problem *p)
{
	void *blocks[] = { p->keys,
			   p->values,
			   p->queries,
			   p->first_visible,
			   p->unit.state,
			   p->unit.queries.data,
			   p->unit.page_mass,
			   p->unit.token_mass,
			   p->unit.output.data,
			   p->unit.log_sum_exp,
			   p->refs };

	for (uint32_t i = 0; i < p->unit.end_page; i++)
		free(p->refs[i].data);
	for (size_t i = 0; i < ARRAY_SIZE(blocks); i++)
		free(blocks[i]);
}

static void solve(struct problem *p, uint32_t nr_threads, uint32_t max_pages, uint64_t *state)
{
	struct kvp_attn_piece table = { .unit = &p->unit, .pages = p->refs };

	if (p->unit.page_mass)
		memset(p->unit.page_mass, 0, p->unit.end_page * sizeof(float));
	if (p->unit.token_mass)
		memset(p->unit.token_mass, 0, p->nr_tokens * sizeof(float));
	solve_in_pieces(&p->attn, &table, nr_threads, max_pages, state);
}

/* Checks the first @nr_queries; the masses too if that is all of them. */
static void check(const struct problem *p, uint32_t nr_queries)
{
	const struct kvp_attn_unit *unit = &p->unit;
	double *mass = test_alloc(p->nr_tokens, sizeof(*mass));
	struct reference_row row = {
		.keys = p->keys,
		.values = p->values,
		.key_dim = p->attn.layout.key_dim,
		.value_dim = p->attn.layout.value_dim,
		.scale = p->attn.scale,
		.softcap = p->attn.softcap,
	};

	for (uint32_t i = 0; i < nr_queries * p->attn.group; i++) {
		uint32_t query = i / p->attn.group, head = i % p->attn.group;

		row.query = p->queries + (size_t)i * row.key_dim;
		row.sink_logit = unit->sink_logits ? &p->sink_logits[head] : NULL;
		row.end = unit->position + query + 1;
		row.first = kvp_max(p->attn.window ? kvp_excess(row.end, p->attn.window) : 0,
				    p->first_visible[query]);
		reference_check_row(&row, kvp_rows_at(unit->output, query, head).data,
				    unit->output.format, unit->log_sum_exp[i], mass);
	}
	if (nr_queries == unit->nr_queries)
		reference_check_mass(mass, p->nr_tokens, p->attn.layout.page_tokens,
				     unit->page_mass, unit->token_mass);
	free(mass);
}

START_TEST(test_output_and_mass_match_the_reference)
{
	uint64_t state = _i;

	for (int shape = 0; shape < SHAPES_PER_SEED; shape++) {
		struct problem p;

		problem_init(&p, &state);
		solve(&p, 3, 100, &state);
		check(&p, p.unit.nr_queries);
		problem_destroy(&p);
	}
}
END_TEST

START_TEST(test_no_bit_depends_on_the_pieces_or_the_threads)
{
	uint64_t state = 1000;

	for (int shape = 0; shape < SHAPES_PER_SEED; shape++) {
		struct problem p;
		size_t bytes;
		void *whole;

		problem_init(&p, &state);
		bytes = p.unit.nr_queries * p.unit.output.token_stride * sizeof(float);
		whole = test_alloc(bytes, 1);
		solve(&p, 1, UINT32_MAX, &state);
		memcpy(whole, p.unit.output.data, bytes);
		memset(p.unit.output.data, 0, bytes);
		solve(&p, 4, 5, &state);
		require(!memcmp(whole, p.unit.output.data, bytes));
		free(whole);
		problem_destroy(&p);
	}
}
END_TEST

START_TEST(test_a_nan_reaches_the_queries_that_see_it_and_no_other)
{
	uint64_t state = 2000;

	for (int shape = 0; shape < SHAPES_PER_SEED; shape++) {
		struct problem p;
		uint32_t last;
		float result;

		problem_init(&p, &state);
		last = p.unit.nr_queries - 1;
		p.first_visible[last] = 0;
		for (uint32_t i = 0; i < p.unit.end_page; i++)
			free(p.refs[i].data);
		free(p.refs);
		if (shape % 2)
			p.keys[(size_t)(p.nr_tokens - 1) * p.attn.layout.key_dim] = NAN;
		else
			p.values[(size_t)(p.nr_tokens - 1) * p.attn.layout.value_dim] = NAN;
		build_pages(&p);
		solve(&p, 2, 100, &state);
		check(&p, last);
		kvp_convert(&result, KVP_FORMAT_F32, kvp_rows_at(p.unit.output, last, 0).data,
			    p.unit.output.format, 1);
		require(isnan(result));
		problem_destroy(&p);
	}
}
END_TEST

static void add_tests(TCase *tcase)
{
	tcase_add_loop_test(tcase, test_output_and_mass_match_the_reference, 0, NR_SEEDS);
	tcase_add_test(tcase, test_no_bit_depends_on_the_pieces_or_the_threads);
	tcase_add_test(tcase, test_a_nan_reaches_the_queries_that_see_it_and_no_other);
}

Suite *kvp_attention_suite(void)
{
	return suite_for_each_kernel("attention", add_tests, NR_SEEDS + 2);
}
