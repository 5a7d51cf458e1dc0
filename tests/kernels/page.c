/* page.c - number formats and the layout of a page. */
#include "kernels/page.h"

#include <math.h>

#include "base/half.h"
#include "kernels/quant.h"
#include "tests/support/test.h"

struct half_type {
	float (*widen)(uint16_t half);
	uint16_t (*narrow)(float value);
	uint16_t infinity;
	int mantissa_bits;
	int bias;
};

static const struct half_type half_types[] = {
	{ kvp_f16_to_float, kvp_float_to_f16, 0x7c00, 10, 15 },
	{ kvp_bf16_to_float, kvp_float_to_bf16, 0x7f80, 7, 127 },
};

/* From the definition. The code of infinity gives the power of two that would come next. */
static double value_of(const struct half_type *type, uint16_t code)
{
	int exponent = code >> type->mantissa_bits;
	int mantissa = code & ((1 << type->mantissa_bits) - 1);

	if (exponent)
		mantissa |= 1 << type->mantissa_bits;
	return ldexp(mantissa, (exponent ? exponent : 1) - type->bias - type->mantissa_bits);
}

START_TEST(test_every_half_widens_exactly_and_narrows_to_nearest_even)
{
	const struct half_type *type = &half_types[_i];

	for (uint16_t code = 0; code < type->infinity; code++) {
		float middle = (float)((value_of(type, code) + value_of(type, code + 1)) / 2);

		require(type->widen(code) == value_of(type, code));
		require(type->widen(code | 0x8000) == -value_of(type, code));
		require(type->narrow(type->widen(code)) == code);
		require(type->narrow(nextafterf(middle, 0)) == code);
		require(type->narrow(middle) == code + (code & 1));
		require(type->narrow(-nextafterf(middle, INFINITY)) == ((code + 1) | 0x8000));
	}
	require(type->widen(type->infinity) == INFINITY);
	require(type->narrow(INFINITY) == type->infinity);
	require(isnan(type->widen(type->narrow(kvp_float_from_bits(0x7f800001)))));
}
END_TEST

START_TEST(test_a_page_has_the_documented_layout_and_nothing_of_its_past)
{
	struct kvp_layout layout = kvp_layout_make(32, 3, 5);
	float keys[20][3], values[20][5], page[32 * (3 + 16)];
	struct kvp_page_io io = {
		.page = page,
		.format = KVP_FORMAT_F32,
		.nr_slots = 20,
		.keys = { keys, 3, 0, KVP_FORMAT_F32, false },
		.values = { values, 5, 0, KVP_FORMAT_F32, false },
	};

	require(kvp_page_bytes(&layout, KVP_FORMAT_F32) == sizeof(page));
	for (int t = 0; t < 20; t++)
		for (int d = 0; d < 5; d++)
			values[t][d] = -(keys[t][d % 3] = (float)(1 + t * 10 + d % 3));
	memset(page, 0xff, sizeof(page));
	kvp_page_store(&layout, &io);
	for (int t = 0; t < 32; t++) {
		for (int d = 0; d < 3; d++)
			require(page[(t / 16 * 3 + d) * 16 + t % 16] == (t < 20 ? keys[t][d] : 0));
		for (int d = 0; d < 16; d++)
			require(page[32 * 3 + t * 16 + d] == (t < 20 && d < 5 ? values[t][d] : 0));
	}
}
END_TEST

/* The slots are a ragged start, two whole tiles and a ragged end. */
START_TEST(test_whole_tiles_are_copied_as_single_tokens_are)
{
	enum {
		FIRST = 13,
		NR_SLOTS = 40,
		DIM = 23,
		PITCH = 25,
		PAGE_FLOATS = 64 * (DIM + 32)
	};
	static float rows[3][NR_SLOTS][PITCH], pages[2][PAGE_FLOATS];
	const struct kvp_layout layout = kvp_layout_make(64, DIM, DIM);
	const struct kvp_rows given = { rows[2], PITCH, 0, KVP_FORMAT_F32, false };
	struct kvp_page_io all = { pages[0], _i, FIRST, NR_SLOTS, given, given }, one;
	uint64_t state = test_seed(_i);

	for (size_t i = 0; i < sizeof(rows[2]); i++)
		((uint8_t *)rows[2])[i] = kvp_random(&state);
	kvp_page_store(&layout, &all);
	all.keys.data = rows[0];
	all.values.data = NULL;
	kvp_page_load(&layout, &all);
	for (uint32_t t = 0; t < NR_SLOTS; t++) {
		one = (struct kvp_page_io){ pages[1],
					    _i,
					    FIRST + t,
					    1,
					    kvp_rows_at(given, t, 0),
					    kvp_rows_at(given, t, 0) };
		kvp_page_store(&layout, &one);
		one.keys.data = rows[1][t];
		one.values.data = NULL;
		kvp_page_load(&layout, &one);
	}
	ck_assert_mem_eq(pages[0], pages[1], sizeof(pages[0]));
	ck_assert_mem_eq(rows[0], rows[1], sizeof(rows[0]));
}
END_TEST

START_TEST(test_pages_have_no_slack)
{
	struct kvp_layout layout = kvp_layout_make(32, 64, 64);
	uint8_t int4 =
		kvp_format_make(KVP_FORMAT_F16, KVP_CODE_INT4, KVP_CODE_INT4, KVP_SCHEME_ROTATED);
	uint8_t kivi =
		kvp_format_make(KVP_FORMAT_F16, KVP_CODE_INT2, KVP_CODE_INT2, KVP_SCHEME_RANGED_32);

	ck_assert_uint_eq(kvp_coded_page_bytes(&layout, int4), 2048 + 64 + 64);
	ck_assert_uint_eq(kvp_coded_page_bytes(&layout, KVP_FORMAT_BF16), 8192);
	/* KIVI's two bits cost three. */
	ck_assert_uint_eq(kvp_coded_page_bytes(&layout, kivi) - sizeof(struct kvp_scales) +
				  kvp_scales_bytes(&layout, KVP_SCHEME_RANGED_32),
			  32 * 128 * 3 / 8);
}
END_TEST

Suite *kvp_page_suite(void)
{
	Suite *suite = suite_create("page");
	TCase *tcase = test_case(suite, "page");

	tcase_add_loop_test(tcase, test_every_half_widens_exactly_and_narrows_to_nearest_even, 0,
			    2);
	tcase_add_test(tcase, test_a_page_has_the_documented_layout_and_nothing_of_its_past);
	tcase_add_loop_test(tcase, test_whole_tiles_are_copied_as_single_tokens_are, KVP_FORMAT_F32,
			    KVP_FORMAT_BF16 + 1);
	tcase_add_test(tcase, test_pages_have_no_slack);
	return suite;
}
