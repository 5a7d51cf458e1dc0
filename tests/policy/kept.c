/* kept.c - which tokens a head holds, and assertions about them. */
#include "tests/policy/kept.h"

#include <math.h>

/* Relative: the pager's scores are sums of single-precision weights. */
#define SCORE_TOLERANCE 1e-4
/* Keys get more: precision moves from their other channels to those that queries heed. */
#define KEY_STEPS 2
#define VALUE_STEPS 1
/* A token is coded again when it moves under newer scales, which shows at 8 bits. */
#define RECODING_ERROR 0.01

struct kept kept_all(uint32_t nr_seen)
{
	struct kept kept = { .count = nr_seen, .nr_seen = nr_seen };

	memset(kept.has, true, nr_seen);
	return kept;
}

static uint32_t list(const struct player *player, uint32_t layer, uint32_t head,
		     struct kvp_kept_token tokens[MAX_TOKENS])
{
	uint32_t count;

	require_ok(kvp_seq_read_head(player->seq, layer, head, MAX_TOKENS, tokens, NULL, NULL,
				     &count));
	return count;
}

struct kept kept_of(const struct player *player, uint32_t layer, uint32_t head)
{
	struct kvp_kept_token tokens[MAX_TOKENS];
	struct kept kept = { .count = list(player, layer, head, tokens),
			     .nr_seen = player->nr_tokens + player->step_tokens };

	for (uint32_t i = 0; i < kept.count; i++) {
		require(tokens[i].position < kept.nr_seen && !kept.has[tokens[i].position]);
		kept.has[tokens[i].position] = true;
	}
	return kept;
}

void kept_add_next(struct kept *kept)
{
	kept->has[kept->nr_seen++] = true;
	kept->count++;
}

void require_same_kept(const struct kept *got, const struct kept *expected)
{
	require(got->nr_seen == expected->nr_seen);
	for (uint32_t at = 0; at < got->nr_seen; at++)
		require_msg(got->has[at] == expected->has[at],
			    "position %u of %u should be %s; %u tokens are kept", at, got->nr_seen,
			    expected->has[at] ? "kept" : "gone", got->count);
}

void require_same_sets(const struct player *got, const struct player *expected)
{
	for_each_head(got, layer, head) {
		struct kept a = kept_of(got, layer, head), b = kept_of(expected, layer, head);

		require_same_kept(&a, &b);
	}
}

void require_same_contents(const struct player *got, const struct player *expected)
{
	require_same_sets(got, expected);
	for_each_head(got, layer, head) {
		struct head a = player_read(got, layer, head);
		struct head b = player_read(expected, layer, head);

		for (uint32_t i = 0; i < a.nr_tokens; i++)
			require_msg(a.tokens[i].key_bits == b.tokens[i].key_bits &&
					    a.tokens[i].value_bits == b.tokens[i].value_bits &&
					    row_distance(a.keys[i], b.keys[i]) == 0 &&
					    row_distance(a.values[i], b.values[i]) == 0,
				    "layer %u, head %u: position %u differs", layer, head,
				    a.tokens[i].position);
		head_free(&a);
		head_free(&b);
	}
}

double row_distance(const float *a, const float *b)
{
	double sum = 0;

	for (uint32_t i = 0; i < DIM; i++)
		sum += ((double)a[i] - b[i]) * ((double)a[i] - b[i]);
	return sqrt(sum / DIM);
}

/* In steps over the script's range of 2. Another token's row is about 0.8 away. */
static double allowed_distance(uint8_t bits, double nr_steps)
{
	return bits < 16 ? nr_steps * 2 / ((1 << bits) - 1) + RECODING_ERROR : 0;
}

void require_token_faithful(const struct player *player, uint32_t layer, uint32_t kv_head,
			    const struct head *head, uint32_t index)
{
	const struct kvp_kept_token *token = &head->tokens[index];
	uint32_t source = layer - player->model->layers[layer].shares_back;
	const struct script_token *written = &player->script->layers[source][token->position];
	double key_off = row_distance(head->keys[index], written->keys[kv_head]);
	double value_off = token->flags & KVP_KEPT_MEAN ?
				   0 :
				   row_distance(head->values[index], written->values[kv_head]);

	require_msg(key_off <= allowed_distance(token->key_bits, KEY_STEPS) &&
			    value_off <= allowed_distance(token->value_bits, VALUE_STEPS),
		    "layer %u, head %u, position %u: the key of %u bits is off by %g, the value "
		    "of %u by %g",
		    layer, kv_head, token->position, token->key_bits, key_off, token->value_bits,
		    value_off);
}

void require_faithful(const struct player *player)
{
	for_each_head(player, layer, kv_head) {
		struct head head = player_read(player, layer, kv_head);

		for (uint32_t i = 0; i < head.nr_tokens; i++)
			require_token_faithful(player, layer, kv_head, &head, i);
		head_free(&head);
	}
}

void require_best_kept(const struct kept *before, const struct kept *after, const double *scores,
		       uint32_t first, uint32_t end)
{
	uint32_t worst_kept = end, best_dropped = end;

	require(before->nr_seen == after->nr_seen);
	for (uint32_t at = 0; at < before->nr_seen; at++) {
		if (!before->has[at] || at < first || at >= end)
			require_msg(after->has[at] == before->has[at], "position %u of %u %s", at,
				    before->nr_seen,
				    before->has[at] ? "had to stay" : "has come back");
		else if (after->has[at] && (worst_kept == end || scores[at] < scores[worst_kept]))
			worst_kept = at;
		else if (!after->has[at] &&
			 (best_dropped == end || scores[at] > scores[best_dropped]))
			best_dropped = at;
	}
	if (worst_kept == end || best_dropped == end)
		return;
	require_msg(scores[best_dropped] - scores[worst_kept] <=
			    SCORE_TOLERANCE * fabs(scores[worst_kept]),
		    "of %u tokens, position %u is kept with %g while %u is dropped with %g",
		    before->nr_seen, worst_kept, scores[worst_kept], best_dropped,
		    scores[best_dropped]);
}

void require_scores(const struct player *player, uint32_t layer, uint32_t head,
		    const double *scores, uint32_t end)
{
	struct kvp_kept_token tokens[MAX_TOKENS];
	uint32_t count = list(player, layer, head, tokens);

	for (uint32_t i = 0; i < count && tokens[i].position < end; i++) {
		double expected = scores[tokens[i].position];

		require_msg(fabs(tokens[i].score - expected) <= SCORE_TOLERANCE * fabs(expected),
			    "position %u of %u has score %g, expected %g", tokens[i].position,
			    player->nr_tokens, tokens[i].score, expected);
	}
}
