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
	tcase_add_test(tcase, test_pages_have_no_slack);
	return suite;
}
