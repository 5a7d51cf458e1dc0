/* ranking.c - a ranking gives the victims that a search of all its blocks would. */
#include "blockstore/reuse/forecast.h"
#include "tests/reuse/cases.h"

#define NR_RANKS 300

static uint64_t seniority(const struct kvp_rank *rank, uint32_t now)
{
	return (uint64_t)(uint32_t)(now - rank->stamp.time) << 24 | rank->stamp.depth;
}

/* Ranks under a forecast that the test writes, whose worth falls with age, or rises. */
struct model {
	struct kvp_forecast forecast;
	struct kvp_ranking *ranking;
	struct kvp_rank ranks[NR_RANKS];
	bool ranked[NR_RANKS];
	uint64_t random;
};

static void stir(struct model *model, uint32_t now)
{
	uint32_t i = kvp_random_below(&model->random, NR_RANKS);
	uint32_t other = kvp_random_below(&model->random, NR_RANKS);
	uint64_t dice = kvp_random(&model->random);
	struct kvp_rank *rank = &model->ranks[i];

	if (!model->ranked[i]) {
		rank->stamp = (struct kvp_stamp){
			.time = now - (dice & 1 ? 0 : kvp_random_below(&model->random, 3000)),
			.depth = dice & 2 ? 0 : dice >> 8 & 7,
			.class = (dice >> 16) % 3,
		};
		kvp_ranking_add(model->ranking, rank);
	} else if (!model->ranked[other] && dice & 1) {
		model->ranks[other] = *rank;
		kvp_ranking_move(model->ranking, rank, &model->ranks[other]);
		model->ranked[other] = true;
	} else {
		kvp_ranking_remove(model->ranking, rank);
	}
	model->ranked[i] = !model->ranked[i];
}

static void check_victim(struct model *model, uint32_t now, bool youngest_first)
{
	const struct kvp_rank *victim = kvp_ranking_victim(model->ranking);

	require(!victim || model->ranked[victim - model->ranks]);
	for (int i = 0; i < NR_RANKS; i++) {
		const struct kvp_rank *rank = &model->ranks[i];

		if (!model->ranked[i])
			continue;
		require(victim);
		if (youngest_first)
			require(kvp_band_of(victim->stamp.time, now) <=
				kvp_band_of(rank->stamp.time, now));
		if (!youngest_first || (rank->stamp.time == victim->stamp.time &&
					rank->stamp.class == victim->stamp.class))
			require(seniority(victim, now) >= seniority(rank, now));
	}
}

START_TEST(test_victim_is_worth_least_and_deepest_while_the_clock_wraps)
{
	struct model *model = test_alloc(1, sizeof(*model));
	uint32_t now = UINT32_MAX - 4000;

	model->random = test_seed(_i);
	for (unsigned class = 0; class < KVP_NR_CLASSES; ++class) {
		for (unsigned band = 0; band < KVP_NR_BANDS; band++) {
			uint8_t worth = _i ? band : KVP_NR_BANDS - band;

			kvp_forecast_set_worth(&model->forecast, class, band,
					       (struct kvp_worth){ worth, worth });
		}
	}
	require_ok(kvp_ranking_create(&model->forecast, &model->ranking));
	for (int step = 0; step < 30000; step++) {
		now += step % 3 == 0;
		model->forecast.now = now;
		stir(model, now);
		check_victim(model, now, _i);
	}
	kvp_ranking_destroy(model->ranking);
	free(model);
}
END_TEST

START_TEST(test_bands_widen_with_age_and_never_skip)
{
	uint64_t random = test_seed(0);

	for (int round = 0; round < 20; round++) {
		uint32_t time = kvp_random(&random);

		require(kvp_band_of(time, time) == 0);
		for (uint32_t age = 1; age < 20000; age++)
			require(kvp_band_of(time, time + age) - kvp_band_of(time, time + age - 1) <=
				1);
		require(kvp_band_of(time, time - 1) == KVP_NR_BANDS - 1);
	}
}
END_TEST

/* A search for each one's place along a list would take hours. */
START_TEST(test_many_late_blocks_leave_in_order)
{
	const uint32_t nr_runs = IS_SANITIZED ? 1 << 10 : 1 << 14, run_blocks = 64;
	struct kvp_rank *ranks = test_alloc((size_t)nr_runs * run_blocks, sizeof(*ranks));
	struct kvp_ranking *ranking = reuse_ranking(NULL);

	for (uint32_t i = 0; i < nr_runs * run_blocks; i++) {
		ranks[i].stamp =
			(struct kvp_stamp){ i / run_blocks * 7919 % nr_runs, i % run_blocks, 0 };
		kvp_ranking_add(ranking, &ranks[i]);
	}
	for (uint32_t i = 0; i < nr_runs * run_blocks; i++) {
		struct kvp_stamp stamp = reuse_evict(ranking)->stamp;

		require(stamp.time == i / run_blocks &&
			stamp.depth == run_blocks - 1 - i % run_blocks);
	}
	require(!kvp_ranking_victim(ranking));
	kvp_ranking_destroy(ranking);
	free(ranks);
}
END_TEST

START_TEST(test_recovered_runs_leave_oldest_first_and_from_their_ends)
{
	/* Two runs that were written in turns, a later one, and one that had been given up. */
	static const struct kvp_stamp written[] = {
		{ 70, 0, 1 },
		{ 71, 0, 2 },
		{ 70, 1, 1 },
		{ 71, 1, 2 },
		{ 70, 2, 1 },
		{ 5, 0, 0 },
		{ 9, 0, KVP_CLASS_NEVER },
		{ 9, 1, KVP_CLASS_NEVER },
	};
	static const int order[] = { 7, 6, 4, 2, 0, 3, 1, 5 };
	struct kvp_learner *learner = reuse_learner(_i, 0);
	struct kvp_ranking *ranking = reuse_ranking(learner);
	struct kvp_rank ranks[ARRAY_SIZE(written)], moved;

	for (size_t i = 0; i < ARRAY_SIZE(written); i++) {
		ranks[i].stamp = written[i];
		kvp_ranking_recover(ranking, &ranks[i]);
	}
	moved = ranks[3];
	kvp_ranking_move(ranking, &ranks[3], &moved);
	for (size_t i = 0; i < ARRAY_SIZE(order); i++)
		ck_assert_ptr_eq(reuse_evict(ranking), order[i] == 3 ? &moved : &ranks[order[i]]);
	kvp_ranking_destroy(ranking);
	kvp_learner_destroy(learner);
}
END_TEST

START_TEST(test_any_stamp_from_a_file_is_safe)
{
	enum {
		NR = 4 * 256
	};
	struct kvp_learner *learner = reuse_learner(KVP_REPLACE_LEARNED, NR);
	struct kvp_ranking *ranking = reuse_ranking(learner);
	struct kvp_rank *ranks = test_alloc(NR, sizeof(*ranks));
	uint64_t random = test_seed(0);

	for (int i = 0; i < NR; i++) {
		ranks[i].stamp = (struct kvp_stamp){ kvp_random(&random) >> (i & 1 ? 62 : 32),
						     kvp_random(&random) >> 40, i / 4 };
		if (i & 2)
			kvp_ranking_add(ranking, &ranks[i]);
		else
			kvp_ranking_recover(ranking, &ranks[i]);
		if (i % 3 == 0) {
			kvp_ranking_remove(ranking, &ranks[i]);
			kvp_ranking_add(ranking, &ranks[i]);
		}
	}
	for (int i = 0; i < NR; i++)
		reuse_evict(ranking);
	require(!kvp_ranking_victim(ranking));
	kvp_ranking_destroy(ranking);
	kvp_learner_destroy(learner);
	free(ranks);
}
END_TEST

/* The cache is full of recovered blocks that nobody wants, and each new key is wanted twice. */
START_TEST(test_recovered_blocks_give_way_gradually)
{
	enum {
		CAPACITY = 2000,
		GAP = 300,
		NR_KEYS = 4 * CAPACITY
	};
	struct kvp_learner *learner = reuse_learner(KVP_REPLACE_LEARNED, CAPACITY);
	struct kvp_ranking *ranking = reuse_ranking(learner);
	struct kvp_rank *ranks = test_alloc(NR_KEYS, sizeof(*ranks));
	bool *cached = test_alloc(NR_KEYS, sizeof(*cached));
	uint32_t nr_recovered = CAPACITY, nr_lost = 0;

	for (int i = 0; i < CAPACITY; i++)
		kvp_ranking_recover(ranking, &ranks[i]);
	for (uint64_t key = CAPACITY; key < NR_KEYS; key++) {
		uint64_t again = key - GAP, victim;

		kvp_learner_request(learner, &key, 1, KVP_HINT_NONE, &ranks[key].stamp);
		kvp_ranking_add(ranking, &ranks[key]);
		cached[key] = true;
		if (cached[again]) {
			kvp_ranking_remove(ranking, &ranks[again]);
			kvp_learner_request(learner, &again, 1, KVP_HINT_NONE, &ranks[again].stamp);
			kvp_ranking_add(ranking, &ranks[again]);
		} else if (again >= CAPACITY) {
			nr_lost++;
		}
		victim = reuse_evict(ranking) - ranks;
		cached[victim] = false;
		if (victim < CAPACITY)
			require(victim == CAPACITY - nr_recovered--);
	}
	ck_assert_uint_eq(nr_lost, 0);
	ck_assert_uint_eq(nr_recovered, 0);
	kvp_ranking_destroy(ranking);
	kvp_learner_destroy(learner);
	free(cached);
	free(ranks);
}
END_TEST

void add_ranking_tests(Suite *suite)
{
	TCase *tcase = test_case(suite, "ranking");

	tcase_add_loop_test(tcase, test_victim_is_worth_least_and_deepest_while_the_clock_wraps, 0,
			    2);
	tcase_add_test(tcase, test_bands_widen_with_age_and_never_skip);
	tcase_add_test(tcase, test_many_late_blocks_leave_in_order);
	tcase_add_loop_test(tcase, test_recovered_runs_leave_oldest_first_and_from_their_ends, 0,
			    2);
	tcase_add_test(tcase, test_any_stamp_from_a_file_is_safe);
	tcase_add_test(tcase, test_recovered_blocks_give_way_gradually);
}
