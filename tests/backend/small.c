/*
 * small.c - each kernel's main paths at sizes that the emulator can run under TSan.
 *
 * A race between lanes often leaves the result right, and only that run shows it.
 */
#include "tests/backend/cases.h"
#include "tests/backend/problem.h"

#define PAGE_TOKENS 32
#define INT(bits, scheme) \
	kvp_format_make(KVP_FORMAT_F16, KVP_CODE_INT##bits, KVP_CODE_INT##bits, KVP_SCHEME_##scheme)
#define NR_TABLES 7

START_TEST(test_a_small_unit_matches_the_reference)
{
	const struct {
		uint32_t dim;
		uint8_t format;
	} tables[NR_TABLES] = {
		{ 64, KVP_FORMAT_F16 },
		{ 128, KVP_FORMAT_BF16 },
		{ 24, KVP_FORMAT_F32 },
		{ 128, INT(4, ROTATED) },
		{ 64, INT(2, RANGED_32) },
		{ 64, INT(8, RANGED) },
		{ 64, 0 },
	};
	const uint32_t dim = tables[_i % NR_TABLES].dim;
	const bool is_prefill = _i >= NR_TABLES, edited = _i % NR_TABLES >= NR_TYPES;
	uint64_t state = test_seed(_i);
	struct kvp_attn attn = attn_make(kvp_layout_make(PAGE_TOKENS, dim, dim), 4, edited, &state);
	/* Several threads share a column's mass only beyond 64 rows. */
	const uint32_t nr_prefill_queries = edited ? 8 : 17;
	struct spec spec = { is_prefill ? nr_prefill_queries : 1, is_prefill ? 60 : 220, edited,
			     tables[_i % NR_TABLES].format, .on_device = target.guest };
	struct problem *p;

	attn.window = 0;
	p = problem_make(&attn, spec, &state);
	solve(&p, 1, WHOLE, &state);
	check(p);
	problem_free(p);
	attn_free(&attn);
}
END_TEST

START_TEST(test_a_small_page_is_coded_as_on_the_cpu)
{
	const uint8_t formats[NR_SCHEMES] = { INT(4, ROTATED), INT(8, RANGED), INT(2, RANGED_32) };
	uint64_t state = test_seed(_i);

	check_recoding(KVP_FORMAT_F16, formats[_i], &state);
	check_recoding(formats[_i], formats[(_i + 1) % NR_SCHEMES], &state);
}
END_TEST

void add_small_tests(struct group *group)
{
	add_loop_test(group, test_a_small_unit_matches_the_reference, 2 * NR_TABLES);
	add_loop_test(group, test_a_small_page_is_coded_as_on_the_cpu, NR_SCHEMES);
	add_round_trip_tests(group);
}
