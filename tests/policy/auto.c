/* auto.c - it loses only what pressure demands, and the least important first. */
#include "tests/policy/cases.h"

#define NR_LAYERS 2
#define PER_THREAD 4

static uint64_t losses(void)
{
	return rig_stats(stage.rig).tokens_evicted + rig_stats(stage.rig).pages_quantized;
}

START_TEST(test_nothing_is_lost_without_pressure)
{
	struct rig_model model = stage_model(NR_LAYERS);
	struct player player, exact;

	model.dtype = _i;
	stage_open_with(model, 440);
	/* This needs all the bits of an f32. */
	stage.script->layers[0][100].values[0][0] = 1.0f / 3;
	player = stage_player("auto");
	exact = stage_player("exact");
	player_step(&exact, 440);
	player_step(&player, 400);
	player_decode(&player, 40);
	require_same_contents(&player, &exact);
	ck_assert_uint_eq(losses(), 0);
}
END_TEST

START_TEST(test_ratio_is_met_and_used)
{
	static const uint32_t ratios[] = { 2, 5, 10 };
	struct player player;

	stage_open(1, 1840);
	player = stage_player("auto:ratio=%u", ratios[_i]);
	for (uint32_t step = 0; step < 40; step++) {
		struct kvp_seq_stats stats;

		player.unchecked = step % 20;
		player_step(&player, !step ? 1700 : step == 20 ? 100 : 1);
		/* A device may be a few steps behind. */
		if (stage.rig->guest_ops)
			require_ok(kvp_seq_compress(player.seq));
		stats = player_stats(&player);
		require_msg(ratios[_i] * stats.footprint_bytes <= stats.dense_16bit_bytes &&
				    ratios[_i] * stats.footprint_bytes >
					    stats.dense_16bit_bytes * 2 / 3,
			    "%u tokens take %lu bytes, of %lu when dense", player.nr_tokens,
			    stats.footprint_bytes, stats.dense_16bit_bytes);
	}
	require_faithful(&player);
}
END_TEST

START_TEST(test_tokens_that_draw_attention_keep_more_bits)
{
	double bits[2] = { 0 }, counts[2] = { 0 };
	struct player player;
	struct head head;

	stage_open(1, 1500);
	player = stage_player("auto:ratio=5");
	player_step(&player, 1500);
	/* In this head, a key's first channel is worth 2 nats. An evicted token has no bits. */
	for (uint32_t at = 0; at < 1500; at++)
		counts[stage.script->layers[0][at].keys[1][0] > 0.5]++;
	head = player_read(&player, 0, 1);
	for (uint32_t i = 0; i < head.nr_tokens; i++)
		bits[stage.script->layers[0][head.tokens[i].position].keys[1][0] > 0.5] +=
			head.tokens[i].key_bits + head.tokens[i].value_bits;
	ck_assert_double_gt(bits[1] / counts[1], 1.2 * bits[0] / counts[0]);
	head_free(&head);
}
END_TEST

START_TEST(test_sequences_share_a_ram_that_is_too_small_without_a_disk)
{
	const uint64_t ram_bytes = 768 * KIB;
	struct player players[4];

	stage_open_on(rig_open(_i, ram_bytes, RIG_NO_DISK), stage_model(NR_LAYERS), 1025);
	for (size_t i = 0; i < ARRAY_SIZE(players); i++)
		players[i] = stage_player("auto");
	/* The first two then lie idle, and must give way to the others. */
	for (size_t pair = 0; pair < ARRAY_SIZE(players); pair += 2) {
		for (uint32_t step = 0; step < 2 * 5; step++) {
			player_step(&players[pair + step % 2], step < 8 ? 256 : 1);
			validate_pager(stage.rig->pager);
		}
	}
	ck_assert_uint_gt(rig_stats(stage.rig).logical_bytes, 2 * ram_bytes);
	ck_assert_uint_le(rig_stats(stage.rig).resident_peak_bytes, ram_bytes);
	for (size_t i = 0; i < ARRAY_SIZE(players); i++) {
		require_faithful(&players[i]);
		ck_assert_uint_gt(player_stats(&players[i]).footprint_bytes, ram_bytes / 24);
	}
}
END_TEST

static void *grow_in_turn(void *arg)
{
	struct player *players = arg;

	for (uint32_t step = 0; step < PER_THREAD; step++)
		player_step(&players[step], 640);
	return NULL;
}

/* Room that one thread frees may be taken by another. The three open steps always fit. */
START_TEST(test_threads_under_pressure_are_not_refused)
{
	struct player players[3][PER_THREAD];
	pthread_t threads[3];

	stage_open_on(rig_open(stage_kind, 2560 * KIB, RIG_NO_DISK), stage_model(NR_LAYERS), 640);
	for (size_t i = 0; i < PER_THREAD * ARRAY_SIZE(threads); i++) {
		players[i / PER_THREAD][i % PER_THREAD] = stage_player("auto");
		players[i / PER_THREAD][i % PER_THREAD].unchecked = true;
	}
	for (size_t i = 0; i < ARRAY_SIZE(threads); i++)
		require(!pthread_create(&threads[i], NULL, grow_in_turn, players[i]));
	for (size_t i = 0; i < ARRAY_SIZE(threads); i++)
		require(!pthread_join(threads[i], NULL));
	ck_assert_uint_gt(rig_stats(stage.rig).logical_bytes, 2560 * KIB);
	for (size_t i = 0; i < ARRAY_SIZE(threads); i++)
		require_faithful(players[i]);
}
END_TEST

START_TEST(test_pressure_never_costs_an_exact_sequence_anything)
{
	struct player exact, lossy;

	stage_open_on(rig_open(stage_kind, 1536 * KIB, RIG_NO_DISK), stage_model(NR_LAYERS), 1536);
	lossy = stage_player("auto");
	exact = stage_player("exact");
	player_step(&lossy, 1536);
	ck_assert_uint_eq(losses(), 0);
	while (exact.nr_tokens < 1536)
		player_step(&exact, 256);
	ck_assert_uint_gt(losses(), 0);
	ck_assert_uint_eq(player_stats(&exact).page_bytes, 1536 * RIG_TOKEN_BYTES / 2);
	require_faithful(&exact);
	require_faithful(&lossy);
}
END_TEST

void add_auto_tests(TCase *tcase)
{
	tcase_add_loop_test(tcase, test_nothing_is_lost_without_pressure, KVP_F32, KVP_BF16 + 1);
	tcase_add_loop_test(tcase, test_ratio_is_met_and_used, 0, 3);
	tcase_add_test(tcase, test_tokens_that_draw_attention_keep_more_bits);
	/* Without a disk, the I/O engine makes no difference. */
	tcase_add_loop_test(tcase, test_sequences_share_a_ram_that_is_too_small_without_a_disk,
			    RIG_CPU_THREAD_IO, NR_RIG_KINDS);
	tcase_add_test(tcase, test_threads_under_pressure_are_not_refused);
	tcase_add_test(tcase, test_pressure_never_costs_an_exact_sequence_anything);
}
