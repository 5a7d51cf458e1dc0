/* cascade.c - its rings hold what a literal reading of the algorithm puts in them. */
#include <math.h>

#include "tests/policy/cases.h"
#include "tests/policy/dense.h"

#define SINKS 4
#define NR_RINGS 3
#define RING 12
#define BUDGET (SINKS + NR_RINGS * RING)
#define LENGTH 260
#define GAMMA 0.9

/* Each ring is oldest first, which is how the algorithm tells its newest and oldest. */
static struct {
	uint32_t positions[RING];
	uint32_t count;
} rings[NR_RINGS];
static double averages[LENGTH];

static void offer(uint32_t position)
{
	uint32_t arrival = position - SINKS;

	for (uint32_t i = 0; i < NR_RINGS; i++) {
		uint32_t *slots = rings[i].positions, count = rings[i].count, oldest = slots[0];
		bool accepting = arrival % (1u << i) == 0;

		if (accepting ? count < RING : !count) {
			slots[rings[i].count++] = position;
			return;
		}
		if (!accepting) {
			if (averages[position] >= averages[slots[count - 1]])
				slots[count - 1] = position;
			return;
		}
		memmove(slots, slots + 1, (RING - 1) * sizeof(*slots));
		slots[RING - 1] = position;
		position = oldest;
	}
}

static struct kept ring_contents(uint32_t nr_seen)
{
	struct kept kept = kept_all(SINKS);

	kept.nr_seen = nr_seen;
	for (uint32_t i = 0; i < NR_RINGS; i++)
		for (uint32_t slot = 0; slot < rings[i].count; slot++)
			kept.has[rings[i].positions[slot]] = true;
	return kept;
}

static void observe(uint32_t head, uint32_t position, const struct kept *seen)
{
	const struct dense_row *row = dense_attend(stage.script, 0, head, position, seen);

	for (uint32_t at = 0; at <= position; at++)
		averages[at] = GAMMA * averages[at] +
			       (1 - GAMMA) * fmax(row->weights[0][at], row->weights[1][at]);
}

START_TEST(test_rings_follow_the_algorithm)
{
	const uint32_t head = _i % KV_HEADS;
	uint32_t nr_offered = SINKS, oldest = SINKS;
	struct kept expected = kept_all(0), got = expected;
	struct player player;

	stage_open(1, LENGTH);
	player = stage_player("cascade:budget=%u,sinks=%u,rings=%u,gamma=%g", BUDGET, SINKS,
			      NR_RINGS, GAMMA);
	while (player.nr_tokens < LENGTH) {
		/* Token by token, or with a prompt and a later turn. */
		uint32_t nr_tokens = _i >= KV_HEADS && player.nr_tokens % 100 == 0 ? 55 : 1;

		for (uint32_t i = 0; i < nr_tokens; i++) {
			kept_add_next(&expected);
			observe(head, player.nr_tokens + i, &expected);
		}
		player_step(&player, nr_tokens);
		if (player.nr_tokens > BUDGET) {
			while (nr_offered < player.nr_tokens)
				offer(nr_offered++);
			expected = ring_contents(player.nr_tokens);
		}
		got = kept_of(&player, 0, head);
		require_same_kept(&got, &expected);
	}
	while (!got.has[oldest])
		oldest++;
	ck_assert_double_eq_tol(LENGTH - oldest, RING * ((1 << NR_RINGS) - 1), 1 << NR_RINGS);
}
END_TEST

START_TEST(test_one_ring_is_streaming)
{
	struct rig_model model = stage_model(1);
	struct player cascade, streaming;

	stage_add_rope(&model, DIM / 2, false);
	stage_open_with(model, 3 * BUDGET);
	cascade = stage_player("cascade:budget=%u,sinks=4,rings=1", BUDGET);
	streaming = stage_player("streaming:budget=%u", BUDGET);
	while (cascade.nr_tokens < 3 * BUDGET) {
		player_step(&cascade, 1);
		player_step(&streaming, 1);
		require_same_sets(&cascade, &streaming);
	}
	require_same_contents(&cascade, &streaming);
}
END_TEST

void add_cascade_tests(TCase *tcase)
{
	tcase_add_loop_test(tcase, test_rings_follow_the_algorithm, 0, 2 * KV_HEADS);
	tcase_add_test(tcase, test_one_ring_is_streaming);
}
