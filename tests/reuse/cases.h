/* cases.h - the parts of the suite for replacement, and what they share. */
#ifndef KVP_TESTS_REUSE_CASES_H
#define KVP_TESTS_REUSE_CASES_H

#include "blockstore/reuse/ranking.h"
#include "tests/support/test.h"

void add_ranking_tests(Suite *suite);
void add_learner_tests(Suite *suite);
void add_reuse_thread_tests(Suite *suite);
void add_hit_ratio_tests(Suite *suite);
void add_serving_tests(Suite *suite);
void add_replay_tests(Suite *suite);

/* With the size that suits tiers of @nr_blocks. */
struct kvp_learner *reuse_learner(enum kvp_replacement replacement, uint64_t nr_blocks);
struct kvp_ranking *reuse_ranking(const struct kvp_learner *learner);

/* Takes the victim out, and returns it. There must be one. */
struct kvp_rank *reuse_evict(struct kvp_ranking *ranking);

#endif
