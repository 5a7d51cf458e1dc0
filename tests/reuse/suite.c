/* suite.c - the suite for replacement. */
#include "tests/reuse/cases.h"

struct kvp_learner *reuse_learner(enum kvp_replacement replacement, uint64_t nr_blocks)
{
	struct kvp_learner *learner;

	require_ok(kvp_learner_create(replacement, &learner));
	require_ok(kvp_learner_resize(learner,
				      kvp_learner_ideal_bytes(learner, nr_blocks, UINT64_MAX)));
	return learner;
}

struct kvp_ranking *reuse_ranking(const struct kvp_learner *learner)
{
	struct kvp_ranking *ranking;

	require_ok(kvp_ranking_create(learner ? kvp_learner_forecast(learner) : NULL, &ranking));
	return ranking;
}

struct kvp_rank *reuse_evict(struct kvp_ranking *ranking)
{
	struct kvp_rank *victim = kvp_ranking_victim(ranking);

	require(victim);
	kvp_ranking_remove(ranking, victim);
	return victim;
}

Suite *kvp_reuse_suite(void)
{
	Suite *suite = suite_create("reuse");

	add_reuse_thread_tests(suite);
	if (HUNTING_RACES) {
		kvp_skip_tests(5, "whole files of the reuse suite, which run on one thread");
		return suite;
	}
	add_ranking_tests(suite);
	add_learner_tests(suite);
	add_hit_ratio_tests(suite);
	add_serving_tests(suite);
	add_replay_tests(suite);
	return suite;
}
