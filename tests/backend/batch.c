/* batch.c - several units in one call, and tables that change between calls. */
#include "tests/backend/cases.h"
#include "tests/backend/problem.h"

#define NR_SEEDS 4

struct batch {
	struct kvp_attn attn;
	struct problem *problems[MAX_BATCH];
	uint32_t count;
};

/* The first is a decode. */
static void batch_init(struct batch *batch, uint32_t count, uint32_t max_slots, uint64_t *state)
{
	uint32_t dim = PICK(state, 64, 128, 40);
	struct kvp_layout layout = kvp_layout_make(PICK(state, 16, 32), dim, dim);
	bool on_device = random_on_device(state), any_edited = kvp_random_below(state, 3);
	enum kvp_format type = random_type(state);

	batch->attn = attn_make(layout, PICK(state, 1, 3, 4), any_edited, state);
	batch->count = count;
	for (uint32_t i = 0; i < count; i++) {
		struct spec spec = { .nr_queries = i ? PICK(state, 1, 1, 1, 3, 20, 35) : 1,
				     .edited = any_edited && kvp_random_below(state, 2),
				     .on_device = on_device };

		spec.nr_slots = spec.nr_queries +
				kvp_random_below(state, max_slots / (spec.nr_queries > 3 ? 8 : 1));
		spec.format = spec.edited ? 0 : type;
		batch->problems[i] = problem_make(&batch->attn, spec, state);
	}
}

static void batch_destroy(struct batch *batch)
{
	for (uint32_t i = 0; i < batch->count; i++)
		problem_free(batch->problems[i]);
	attn_free(&batch->attn);
}

static void solve_and_check(struct batch *batch, uint32_t max_pages, uint64_t *state)
{
	solve(batch->problems, batch->count, max_pages, state);
	for (uint32_t i = 0; i < batch->count; i++)
		check(batch->problems[i]);
}

START_TEST(test_a_ragged_batch_matches_the_reference)
{
	uint64_t state = test_seed(_i);
	struct batch batch;

	batch_init(&batch, _i ? 7 : MAX_BATCH, _i ? 1000 : 60, &state);
	solve_and_check(&batch, _i % 2 ? 12 : WHOLE, &state);
	batch_destroy(&batch);
}
END_TEST

START_TEST(test_no_bit_of_a_decode_depends_on_the_batch)
{
	uint64_t state = test_seed(10 + _i);
	const struct buffer *output;
	struct batch batch;
	void *alone;

	batch_init(&batch, 5, 1500, &state);
	output = &batch.problems[0]->output.buffer;
	solve(batch.problems, 1, WHOLE, &state);
	alone = memcpy(test_alloc(output->len_bytes, 1), output->host, output->len_bytes);
	solve(batch.problems, batch.count, 20, &state);
	problem_describe(batch.problems[0]);
	expect(!memcmp(alone, output->host, output->len_bytes));
	free(alone);
	batch_destroy(&batch);
}
END_TEST

static uint64_t uploaded_bytes(void)
{
	struct kvp_backend_counters counters = { 0 };

	if (target.ops->count)
		target.ops->count(target.backend, &counters);
	return counters.table_upload_bytes;
}

START_TEST(test_only_the_entries_that_changed_need_a_refresh)
{
	uint64_t state = test_seed(20 + _i), before;
	struct batch batch;

	batch_init(&batch, 3, 500, &state);
	solve(batch.problems, batch.count, WHOLE, &state);
	for (uint32_t i = 0; i < batch.count; i++)
		for (uint32_t page = 0; page < batch.problems[i]->table.nr_pages; page++)
			if (!kvp_random_below(&state, 4))
				table_renew(batch.problems[i], page, &state);
	solve_and_check(&batch, _i % 2 ? 6 : WHOLE, &state);
	before = uploaded_bytes();
	solve_and_check(&batch, WHOLE, &state);
	expect(uploaded_bytes() == before);
	batch_destroy(&batch);
}
END_TEST

START_TEST(test_a_table_that_grows_keeps_its_entries)
{
	uint64_t state = test_seed(30 + _i);
	struct kvp_attn attn = attn_make(kvp_layout_make(16, 16, 16), 2, true, &state);
	struct spec spec = { 1, 16 * 300, true, .on_device = random_on_device(&state) };
	struct problem *p = problem_make(&attn, spec, &state);

	for (uint32_t end = 2; end <= p->table.nr_pages; end = 3 * end + 1) {
		p->unit.end_page = end;
		p->unit.nr_lanes = target.ops->lanes(&attn, &p->unit, 2);
		solve(&p, 1, WHOLE, &state);
		check(p);
	}
	problem_free(p);
	attn_free(&attn);
}
END_TEST

START_TEST(test_masses_are_added_to)
{
	uint64_t state = test_seed(40 + _i);
	struct kvp_attn attn = attn_make(kvp_layout_make(32, 64, 64), 4, false, &state);
	struct spec spec = { _i % 2 ? 30 : 1, 100, false, KVP_FORMAT_F16,
			     .on_device = _i / 2 && target.guest };
	struct problem *p = problem_make(&attn, spec, &state);

	while (!p->unit.page_mass || !p->unit.token_mass) {
		problem_free(p);
		p = problem_make(&attn, spec, &state);
	}
	solve(&p, 1, WHOLE, &state);
	p->nr_earlier = 1;
	solve(&p, 1, WHOLE, &state);
	check(p);
	problem_free(p);
}
END_TEST

void add_batch_tests(struct group *group)
{
	add_loop_test(group, test_a_ragged_batch_matches_the_reference, NR_SEEDS);
	add_loop_test(group, test_no_bit_of_a_decode_depends_on_the_batch, NR_SEEDS);
	add_loop_test(group, test_only_the_entries_that_changed_need_a_refresh, NR_SEEDS);
	add_loop_test(group, test_a_table_that_grows_keeps_its_entries, 2);
	add_loop_test(group, test_masses_are_added_to, 4);
}
