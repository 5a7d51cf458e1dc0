/*
 * player.h - feed a script to a sequence, as an engine would.
 *
 * Every step compares attention with the reference over the kept set as it reads back.
 */
#ifndef KVP_TESTS_POLICY_PLAYER_H
#define KVP_TESTS_POLICY_PLAYER_H

#include "tests/policy/script.h"

struct player {
	struct kvp_seq *seq;
	const struct rig_model *model;
	const struct script *script;
	uint32_t nr_tokens; /* committed */
	uint32_t step_tokens;
	bool unchecked; /* attention goes unchecked, for speed or because the script is not finite
			 */
};

/* What one KV head holds, by rising position. */
struct head {
	uint32_t nr_tokens;
	struct kvp_kept_token *tokens;
	float (*keys)[DIM];
	float (*values)[DIM];
};

/* @policy is a format. The sequence lives until it is freed or the pager is closed. */
__attribute__((format(printf, 3, 4))) struct player
player_start(const struct rig_model *model, const struct script *script, const char *policy, ...);

/* The child goes on with @script, which must agree with what has been fed. */
struct player player_fork(const struct player *parent, const struct script *script);

/* Runs every layer of a step and leaves it open. Passes on a refusal by kvp_step_begin(). */
int player_forward(struct player *player, uint32_t nr_tokens);
void player_commit(struct player *player);
void player_commit_deferred(struct player *player);
void player_abort(struct player *player);
int player_truncate(struct player *player, uint32_t nr_tokens);

/* A step by hand: each layer takes its tokens at @indices, and attends with all of them. */
int player_begin(struct player *player, uint32_t nr_tokens);
int player_run_selected(const struct player *player, uint32_t layer, const uint32_t *indices,
			uint32_t nr_tokens);

/* A whole step, and @nr_steps steps of one token. */
void player_step(struct player *player, uint32_t nr_tokens);
void player_decode(struct player *player, uint32_t nr_steps);

/* Checks the attention of the last @nr_queries tokens between steps, with their token_mass. */
void player_probe(const struct player *player, uint32_t layer, uint32_t nr_queries);

struct kvp_seq_stats player_stats(const struct player *player);

struct head player_read(const struct player *player, uint32_t layer, uint32_t head);
void head_free(struct head *head);

/* Declares its two counters. */
// NOLINTBEGIN(bugprone-macro-parentheses)
#define for_each_head(player, layer, head) \
	for (uint32_t layer = 0; layer < (player)->model->nr_layers; layer++) \
		for (uint32_t head = 0; head < KV_HEADS; head++)
// NOLINTEND(bugprone-macro-parentheses)

#endif
