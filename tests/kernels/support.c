/* support.c - what the kernels' suites share. */
#include "tests/kernels/support.h"

#include <math.h>

#include "tests/support/reference.h"

const struct kvp_kernel *kernel_under_test;

static void use_scalar(void)
{
	require_ok(kvp_kernel_find("scalar", &kernel_under_test));
}

static void use_avx2(void)
{
	require_ok(kvp_kernel_find("avx2", &kernel_under_test));
}

Suite *suite_for_each_kernel(const char *name, void (*add_tests)(TCase *tcase), int nr_tests)
{
	static const struct {
		const char *name;
		void (*setup)(void);
	} kernels[] = { { "scalar", use_scalar }, { "avx2", use_avx2 } };
	Suite *suite = suite_create(name);

	for (size_t i = 0; i < ARRAY_SIZE(kernels); i++) {
		const struct kvp_kernel *kernel;
		TCase *tcase;

		if (kvp_kernel_find(kernels[i].name, &kernel)) {
			kvp_skip_tests(nr_tests, kvp_error_message());
			continue;
		}
		tcase = test_case(suite, kernels[i].name);
		tcase_add_checked_fixture(tcase, kernels[i].setup, NULL);
		add_tests(tcase);
	}
	return suite;
}

float *random_floats(uint64_t *state, size_t count, float amplitude, enum kvp_format format)
{
	float *values = test_alloc(count, sizeof(*values));

	reference_fill(values, count, kvp_random(state), amplitude, format);
	return values;
}

float random_gaussian(uint64_t *state)
{
	float radius = sqrtf(-2 * logf((float)(1 - kvp_random_unit(state))));

	return radius * cosf((float)(2 * M_PI * kvp_random_unit(state)));
}

struct kvp_layout random_layout(uint64_t *state)
{
	uint32_t any_dim = 1 + kvp_random_below(state, 256);
	uint32_t key_dim = PICK(state, 1, 64, 80, 128, 256, any_dim, any_dim);
	uint32_t value_dim = PICK(state, key_dim, key_dim, 257 - any_dim);

	return kvp_layout_make(PICK(state, 16, 32, 32, 32, 48, 256), key_dim, value_dim);
}

void solve_in_pieces(const struct kvp_attn *attn, const struct kvp_attn_piece *table,
		     uint32_t nr_threads, uint32_t max_pages, uint64_t *state)
{
	const struct kvp_attn_unit *unit = table->unit;
	struct kvp_executor executor = { kvp_workers_run, NULL, nr_threads };
	struct kvp_attn_piece piece = { .unit = unit, .first_page = unit->first_page };
	struct kvp_workers *workers;

	require_ok(kvp_workers_create(nr_threads, &workers));
	executor.context = workers;
	memset(unit->state, 0xff, kvp_attn_state_bytes(attn, unit));
	for (; piece.first_page < unit->end_page; piece.first_page += piece.nr_pages) {
		size_t slot = (size_t)piece.first_page * attn->layout.page_tokens;

		piece.pages = table->pages + piece.first_page;
		piece.extras = table->extras ? table->extras + piece.first_page : NULL;
		piece.positions = table->positions ? table->positions + slot : NULL;
		piece.shifts = table->shifts ? table->shifts + slot : NULL;
		piece.nr_pages = kvp_min(1 + kvp_random_below(state, max_pages),
					 unit->end_page - piece.first_page);
		kvp_attn_accumulate(attn, kernel_under_test, &executor, &piece, 1);
	}
	kvp_attn_finish(attn, &executor, unit, 1);
	kvp_workers_destroy(workers);
}

struct tokens tokens_make(struct kvp_layout layout)
{
	return (struct tokens){ layout,
				test_alloc(layout.page_tokens * layout.key_dim, sizeof(float)),
				test_alloc(layout.page_tokens * layout.value_dim, sizeof(float)) };
}

static void fill_channels(float *tokens, uint32_t nr_tokens, uint32_t dim, uint64_t *state)
{
	for (uint32_t c = 0; c < dim; c++) {
		float offset = 0.5f * random_gaussian(state);
		float spread = 0.25f + (float)kvp_random_unit(state);

		for (uint32_t t = 0; t < nr_tokens; t++)
			tokens[t * dim + c] = offset + spread * random_gaussian(state);
	}
}

struct tokens tokens_random(struct kvp_layout layout, uint64_t *state)
{
	struct tokens tokens = tokens_make(layout);

	fill_channels(tokens.keys, layout.page_tokens, layout.key_dim, state);
	fill_channels(tokens.values, layout.page_tokens, layout.value_dim, state);
	return tokens;
}

void tokens_free(struct tokens *tokens)
{
	free(tokens->keys);
	free(tokens->values);
}

struct kvp_scales *tokens_fit(const struct tokens *tokens, enum kvp_scheme scheme,
			      const float *query_power)
{
	struct kvp_scales *scales = test_alloc(kvp_scales_bytes(&tokens->layout, scheme) - 1, 1);

	kvp_scales_fit(scales, &tokens->layout, scheme, tokens->keys, tokens->values,
		       tokens->layout.page_tokens, query_power);
	return scales;
}

struct kvp_coded_page page_make(const struct kvp_layout *layout, uint8_t format,
				const struct kvp_scales *scales)
{
	return (struct kvp_coded_page){ test_alloc(kvp_coded_page_bytes(layout, format) - 1, 1),
					kvp_format_is_quantized(format) ? scales : NULL, format };
}

static void move_all(const struct kvp_layout *layout, struct kvp_coded_page to,
		     struct kvp_coded_page from, struct kvp_coding_error *errors)
{
	struct kvp_move move = { from, to, layout->page_tokens, .errors = errors };

	for (uint32_t t = 0; t < layout->page_tokens; t++)
		move.from_slots[t] = move.to_slots[t] = t;
	kvp_page_move(kernel_under_test, layout, &move);
}

static struct kvp_page_io io_of(const struct tokens *tokens, void *page)
{
	return (struct kvp_page_io){
		.page = page,
		.format = KVP_FORMAT_F32,
		.nr_slots = tokens->layout.page_tokens,
		.keys = { tokens->keys, tokens->layout.key_dim, 0, KVP_FORMAT_F32 },
		.values = { tokens->values, tokens->layout.value_dim, 0, KVP_FORMAT_F32 },
	};
}

struct kvp_coded_page tokens_encode(const struct tokens *tokens, uint8_t format,
				    const struct kvp_scales *scales,
				    struct kvp_coding_error *errors)
{
	struct kvp_coded_page plain = page_make(&tokens->layout, KVP_FORMAT_F32, NULL);
	struct kvp_coded_page page = page_make(&tokens->layout, format, scales);
	struct kvp_page_io io = io_of(tokens, plain.data);

	kvp_page_store(&tokens->layout, &io);
	move_all(&tokens->layout, page, plain, errors);
	free(plain.data);
	return page;
}

struct tokens tokens_decode(struct kvp_layout layout, struct kvp_coded_page page)
{
	struct kvp_coded_page plain = page_make(&layout, KVP_FORMAT_F32, NULL);
	struct tokens tokens = tokens_make(layout);
	struct kvp_page_io io = io_of(&tokens, plain.data);

	move_all(&layout, plain, page, NULL);
	kvp_page_load(&layout, &io);
	free(plain.data);
	return tokens;
}
