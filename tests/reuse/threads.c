/* threads.c - a second tier ranks by the forecast while the learner changes it. */
#include <stdatomic.h>

#include "tests/reuse/cases.h"

#define NR_RANKS 256

struct tier {
	pthread_mutex_t lock; /* of the ranking and its blocks, but not of the learner */
	struct kvp_ranking *ranking;
	struct kvp_rank ranks[NR_RANKS];
	atomic_bool stop;
};

static void *churn(void *arg)
{
	struct tier *tier = arg;

	while (!atomic_load_explicit(&tier->stop, memory_order_relaxed)) {
		pthread_mutex_lock(&tier->lock);
		kvp_ranking_add(tier->ranking, reuse_evict(tier->ranking));
		pthread_mutex_unlock(&tier->lock);
		sched_yield();
	}
	return NULL;
}

START_TEST(test_forecast_needs_no_lock)
{
	struct kvp_learner *learner = reuse_learner(KVP_REPLACE_LEARNED, NR_RANKS);
	struct tier tier = { PTHREAD_MUTEX_INITIALIZER, .ranking = reuse_ranking(learner) };
	uint64_t random = test_seed(0);
	pthread_t thread;

	for (int i = 0; i < NR_RANKS; i++)
		kvp_ranking_recover(tier.ranking, &tier.ranks[i]);
	require(!pthread_create(&thread, NULL, churn, &tier));
	for (int step = 0; step < 20000; step++) {
		uint64_t key = kvp_random_below(&random, NR_RANKS);
		struct kvp_stamp stamp;

		if (step % 1000 == 0)
			require_ok(kvp_learner_resize(learner, step % 3000 * KIB));
		kvp_learner_request(learner, &key, 1, step % 3, &stamp);
		if (step % 16)
			continue;
		pthread_mutex_lock(&tier.lock);
		kvp_ranking_remove(tier.ranking, &tier.ranks[key]);
		tier.ranks[key].stamp = stamp;
		kvp_ranking_add(tier.ranking, &tier.ranks[key]);
		pthread_mutex_unlock(&tier.lock);
	}
	tier.stop = true;
	pthread_join(thread, NULL);
	for (int i = 0; i < NR_RANKS; i++)
		reuse_evict(tier.ranking);
	ck_assert_ptr_null(kvp_ranking_victim(tier.ranking));
	kvp_ranking_destroy(tier.ranking);
	kvp_learner_destroy(learner);
}
END_TEST

void add_reuse_thread_tests(Suite *suite)
{
	tcase_add_test(test_case(suite, "reuse-threads"), test_forecast_needs_no_lock);
}
