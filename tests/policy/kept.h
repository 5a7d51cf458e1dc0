/* kept.h - which tokens a head holds, and assertions about them. */
#ifndef KVP_TESTS_POLICY_KEPT_H
#define KVP_TESTS_POLICY_KEPT_H

#include "tests/policy/player.h"

/* By position. */
struct kept {
	uint32_t count;
	uint32_t nr_seen;
	bool has[MAX_TOKENS];
};

/* The positions below @nr_seen. */
struct kept kept_all(uint32_t nr_seen);
struct kept kept_of(const struct player *player, uint32_t layer, uint32_t head);

/* What the query of the next token will see. */
void kept_add_next(struct kept *kept);

void require_same_kept(const struct kept *got, const struct kept *expected);

/* In every head. */
void require_same_sets(const struct player *got, const struct player *expected);

/* The same tokens, at the same precisions, with the same bits. */
void require_same_contents(const struct player *got, const struct player *expected);

/* Each token is near its script, and exactly that unless it is quantized. For unshifted keys. */
void require_faithful(const struct player *player);
void require_token_faithful(const struct player *player, uint32_t layer, uint32_t kv_head,
			    const struct head *head, uint32_t index);

/*
 * @after has nothing that @before lacks. It has all of @before outside the positions
 * [@first, @end), and inside them the highest @scores, with ties going either way.
 */
void require_best_kept(const struct kept *before, const struct kept *after, const double *scores,
		       uint32_t first, uint32_t end);

/* The head reports @scores for its tokens below position @end. */
void require_scores(const struct player *player, uint32_t layer, uint32_t head,
		    const double *scores, uint32_t end);

/* The RMS of the difference between two rows. */
double row_distance(const float *a, const float *b);

#endif
