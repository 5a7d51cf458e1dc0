/* rope.c - shifting a key against the C library's sine and cosine. */
#include <math.h>

#include "tests/backend/tokens.h"

#define NR_PAIRS 24
#define DIM 64

START_TEST(test_a_shift_turns_each_pair_by_its_angle)
{
	const bool interleaved = _i;
	struct kvp_rope *rope = test_alloc(kvp_rope_bytes(NR_PAIRS) - 1, 1);
	float frequencies[NR_PAIRS], turned[DIM];
	uint64_t state = 1;

	for (int i = 0; i < NR_PAIRS; i++)
		frequencies[i] = powf(1e6f, -(float)i / NR_PAIRS);
	kvp_rope_init(rope, frequencies, NR_PAIRS, interleaved);
	for (int round = 0; round < 310; round++) {
		uint32_t shift = kvp_random_below(&state, 1u << round % 31);
		float *key = random_floats(&state, DIM, 1, KVP_FORMAT_F32);

		memcpy(turned, key, sizeof(turned));
		kvp_rope_shift(rope, turned, shift);
		for (int i = 0; i < NR_PAIRS; i++) {
			int x = interleaved ? 2 * i : i, y = interleaved ? x + 1 : x + NR_PAIRS;
			double angle = (double)frequencies[i] * shift;

			require(fabs(key[x] * cos(angle) - key[y] * sin(angle) - turned[x]) < 2e-6);
			require(fabs(key[x] * sin(angle) + key[y] * cos(angle) - turned[y]) < 2e-6);
		}
		for (int c = 2 * NR_PAIRS; c < DIM; c++)
			require(turned[c] == key[c]);
		free(key);
	}
	free(rope);
}
END_TEST

Suite *kvp_rope_suite(void)
{
	Suite *suite = suite_create("rope");

	tcase_add_loop_test(test_case(suite, "rope"), test_a_shift_turns_each_pair_by_its_angle, 0,
			    2);
	return suite;
}
