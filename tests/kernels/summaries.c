/* summaries.c - sketches and Quest's bounds against their definitions. */
#include <math.h>

#include "kernels/bounds.h"
#include "kernels/floats.h"
#include "kernels/kernel.h"
#include "tests/backend/tokens.h"

#define NR_PAGES 3
#define NR_ROUNDS 60
#define MAX_TILES (NR_PAGES * KVP_LAYOUT_MAX_TOKENS / KVP_TILE_TOKENS)

/* The pages are alike but for their masks. */
struct problem {
	const struct kvp_kernel *kernel;
	struct tokens tokens;
	struct kvp_channels channels;
	uint8_t *sketches;
	uint16_t masks[MAX_TILES];
	uint32_t nr_rows;
	float softcap;
	float rows[KVP_SKETCH_ROWS][KVP_LAYOUT_MAX_DIM];
	float references[KVP_SKETCH_ROWS];
	float masses[KVP_SKETCH_ROWS][NR_PAGES];
	float energies[KVP_SKETCH_ROWS][NR_PAGES];
};

static void pose(struct problem *problem, const struct kvp_kernel *kernel, uint64_t *state)
{
	const struct kvp_layout *layout = &problem->tokens.layout;
	struct kvp_scales *scales;

	*problem = (struct problem){ kernel, .tokens = tokens_random(random_layout(state), state) };
	problem->nr_rows = 1 + kvp_random_below(state, KVP_SKETCH_ROWS);
	problem->softcap = (float)PICK(state, 0, 0, 4);
	scales = tokens_fit(&problem->tokens, KVP_SCHEME_ROTATED, NULL);
	kvp_scales_widen(scales, layout, KVP_SCHEME_ROTATED, kernel->coding->convert,
			 &problem->channels);
	free(scales);
	problem->sketches = test_alloc(NR_PAGES * kvp_sketch_bytes(layout) - 1, 1);
	for (uint32_t i = layout->page_tokens / KVP_TILE_TOKENS; i < MAX_TILES; i++)
		problem->masks[i] = PICK(state, kvp_random(state), kvp_random(state), UINT16_MAX);
	for (uint32_t row = 0; row < problem->nr_rows; row++) {
		problem->references[row] = 3 * random_gaussian(state);
		for (uint32_t c = 0; c < layout->key_dim; c++)
			problem->rows[row][c] =
				random_gaussian(state) / sqrtf((float)layout->key_dim);
	}
}

static void solve(struct problem *problem, const struct kvp_kernel *estimator)
{
	const struct kvp_layout *layout = &problem->tokens.layout;
	const struct kvp_coding_ops *coding = problem->kernel->coding;
	struct kvp_sketch_query queries[KVP_SKETCH_ROWS];

	for (size_t page = 0; page < NR_PAGES; page++)
		kvp_sketch_page(coding, layout, &problem->channels, problem->tokens.keys,
				problem->sketches + page * kvp_sketch_bytes(layout));
	for (uint32_t row = 0; row < problem->nr_rows; row++) {
		kvp_sketch_prepare(coding, layout, &problem->channels, problem->rows[row],
				   &queries[row]);
		queries[row].base = kvp_floats_dot(problem->rows[row], problem->channels.key_offset,
						   layout->key_dim);
		queries[row].reference = problem->references[row];
	}
	estimator->estimate(&(struct kvp_estimate){
		.layout = layout,
		.sketches = problem->sketches,
		.masks = problem->masks,
		.nr_pages = NR_PAGES,
		.nr_rows = problem->nr_rows,
		.queries = queries,
		.softcap = problem->softcap,
		.masses = *problem->masses,
		.energies = *problem->energies,
		.pitch = NR_PAGES,
	});
}

static void discard(struct problem *problem)
{
	tokens_free(&problem->tokens);
	free(problem->sketches);
}

/* In base 2, from the key's signs and mean magnitude, with nothing rounded. */
static double plain_logit(const struct problem *problem, uint32_t row, size_t token,
			  double allowance)
{
	const struct kvp_channels *channels = &problem->channels;
	const uint32_t dim = problem->tokens.layout.key_dim;
	float key[KVP_LAYOUT_MAX_DIM], query[KVP_LAYOUT_MAX_DIM];
	double logit = 0, size = 0, agreement = 0, power = 0;

	for (uint32_t c = 0; c < dim; c++) {
		key[c] = (problem->tokens.keys[token * dim + c] - channels->key_offset[c]) /
			 channels->key_scale[c];
		query[c] = problem->rows[row][c] * channels->key_scale[c];
		logit += (double)problem->rows[row][c] * channels->key_offset[c];
	}
	kvp_coding_scalar.rotate(key, dim);
	kvp_coding_scalar.rotate(query, dim);
	for (uint32_t c = 0; c < dim; c++) {
		size += fabsf(key[c]) / (double)dim;
		agreement += key[c] > 0 ? query[c] : -query[c];
		power += (double)query[c] * query[c];
	}
	logit += size * agreement + allowance * M_LN2 / 2 * (M_PI_2 - 1) * size * size * power;
	return problem->softcap ? problem->softcap * tanh(logit / problem->softcap) : logit;
}

/* Of the low weights or, with @power 2, of the squares of the high ones. */
static double plain_sum(const struct problem *problem, uint32_t row, uint32_t page, double power)
{
	const uint32_t page_tokens = problem->tokens.layout.page_tokens;
	double mass = 0;

	for (uint32_t slot = 0, at = page * page_tokens; slot < page_tokens; slot++, at++)
		if (!(problem->masks[at / KVP_TILE_TOKENS] >> at % KVP_TILE_TOKENS & 1))
			mass += exp2(power * (plain_logit(problem, row, slot, power / 2) -
					      problem->references[row]));
	return mass;
}

static void require_near(double got, double expected, double factor)
{
	require_msg(got <= expected * factor && expected <= got * factor, "%g, expected %g", got,
		    expected);
}

/* _i: the fastest kernel, in place of the scalar one. */
static const struct kvp_kernel *kernel_for(int index)
{
	const struct kvp_kernel *kernel;

	require_ok(kvp_kernel_find(index ? NULL : "scalar", &kernel));
	return kernel;
}

START_TEST(test_an_estimate_is_what_the_signs_and_sizes_say)
{
	uint64_t state = test_seed(800 + _i);
	struct problem problem;

	for (int round = 0; round < NR_ROUNDS; round++) {
		float scalar[KVP_SKETCH_ROWS][NR_PAGES], energies[KVP_SKETCH_ROWS][NR_PAGES];
		double slack;

		pose(&problem, kernel_for(_i), &state);
		solve(&problem, &kvp_kernel_scalar);
		memcpy(scalar, problem.masses, sizeof(scalar));
		memcpy(energies, problem.energies, sizeof(energies));
		slack = problem.tokens.layout.key_dim < 16 ? 2 : 1.35;
		solve(&problem, problem.kernel);
		for (uint32_t i = 0; i < problem.nr_rows * NR_PAGES; i++) {
			uint32_t row = i / NR_PAGES, page = i % NR_PAGES;

			/* Its exponential is rough; and sizes and entries have eight bits. */
			require_near(problem.masses[row][page], scalar[row][page], 1.04);
			require_near(scalar[row][page], plain_sum(&problem, row, page, 1), slack);
			require_near(problem.energies[row][page], energies[row][page], 1.08);
			require_near(energies[row][page], plain_sum(&problem, row, page, 2),
				     slack * slack);
		}
		discard(&problem);
	}
}
END_TEST

/* A mass that is not finite would spoil the shares of every other page. */
START_TEST(test_estimates_are_finite_whatever_keys_and_queries_hold)
{
	static const float extremes[] = { NAN, INFINITY, -INFINITY, 1e30f, 1e-42f, 0 };
	uint64_t state = test_seed(810 + _i);
	struct problem problem;

	for (size_t round = 0; round < NR_ROUNDS; round++) {
		float extreme = extremes[round % ARRAY_SIZE(extremes)];
		size_t place = round / ARRAY_SIZE(extremes) % 3;

		pose(&problem, kernel_for(_i), &state);
		for (uint32_t c = 0; place == 0 && c < problem.tokens.layout.key_dim; c++)
			problem.rows[0][c] = extreme;
		if (place == 1)
			problem.tokens.keys[0] = extreme;
		if (place == 2)
			problem.references[0] = extreme;
		solve(&problem, problem.kernel);
		for (uint32_t i = 0; i < problem.nr_rows * NR_PAGES; i++) {
			float mass = problem.masses[i / NR_PAGES][i % NR_PAGES] +
				     problem.energies[i / NR_PAGES][i % NR_PAGES];

			require_msg(isfinite(mass) && mass >= 0, "%g in place %zu gives %g",
				    extreme, place, mass);
		}
		discard(&problem);
	}
}
END_TEST

START_TEST(test_a_bound_holds_for_every_key_and_is_tight)
{
	uint64_t state = test_seed(820 + _i);

	for (int round = 0; round < NR_ROUNDS; round++) {
		struct tokens tokens = tokens_random(random_layout(&state), &state);
		const size_t dim = tokens.layout.key_dim;
		uint16_t *bounds = test_alloc(2 * dim - 1, sizeof(*bounds));
		float *query = random_floats(&state, dim, 1, KVP_FORMAT_F32), score = -INFINITY;
		double corner = 0, reach = 0;

		kvp_bounds_page(&tokens.layout, tokens.keys, bounds);
		kvp_bounds_score(kernel_for(_i)->coding->convert, &tokens.layout, bounds, 1, query,
				 &score);
		/* No key gives more than the sum of the largest products. */
		for (size_t c = 0; c < dim; c++) {
			double most = -INFINITY;

			for (size_t token = 0; token < tokens.layout.page_tokens; token++)
				most = fmax(most, (double)query[c] * tokens.keys[token * dim + c]);
			corner += most;
			reach += fabs(most);
		}
		require(score >= corner - 1e-6 * reach && score <= corner + 0x1p-9 * reach + 1e-6);
		free(query);
		free(bounds);
		tokens_free(&tokens);
	}
}
END_TEST

Suite *kvp_summaries_suite(void)
{
	Suite *suite = suite_create("summaries");
	TCase *tcase = test_case(suite, "summaries");

	if (HUNTING_RACES) {
		kvp_skip_tests(6, "the summaries suite under TSan: it has one thread");
		return suite;
	}
	tcase_add_loop_test(tcase, test_an_estimate_is_what_the_signs_and_sizes_say, 0, 2);
	tcase_add_loop_test(tcase, test_estimates_are_finite_whatever_keys_and_queries_hold, 0, 2);
	tcase_add_loop_test(tcase, test_a_bound_holds_for_every_key_and_is_tight, 0, 2);
	return suite;
}
