/* player.c - feed a script to a sequence, as an engine would. */
#include "tests/policy/player.h"

#include <math.h>
#include <stdarg.h>
#include <stdio.h>

#include "tests/policy/stage.h"
#include "tests/support/engine.h"
#include "tests/support/reference.h"

/* On quantized pages the kernels round queries and weights to integers. */
#define QUANTIZED_SLACK 2e-3
/* CUDA does not, but sums over codes cancel more than plain ones do. */
#define CUDA_QUANTIZED_SLACK 1e-4
/* About that of a script. */
#define LARGEST_LOGIT 4
/* A step attends at least this many of its last queries, and checks them and its first. */
#define CHECKED_QUERIES 2
/* Of selected tokens, whose gaps lie in between, it also checks one in so many. */
#define SELECTED_STRIDE 13

struct player player_start(const struct rig_model *model, const struct script *script,
			   const char *policy, ...)
{
	struct player player = { .model = model, .script = script };
	char spec[256];
	struct kvp_seq_options options = KVP_INIT(kvp_seq_options, .policy = spec);
	va_list args;

	va_start(args, policy);
	vsnprintf(spec, sizeof(spec), policy, args);
	va_end(args);
	require_ok(kvp_seq_create(model->handle, &options, &player.seq));
	return player;
}

struct player player_fork(const struct player *parent, const struct script *script)
{
	struct player child = *parent;

	child.script = script;
	require_ok(kvp_seq_fork(parent->seq, &child.seq));
	return child;
}

struct head player_read(const struct player *player, uint32_t layer, uint32_t head)
{
	uint32_t capacity = player->nr_tokens + player->step_tokens;
	struct head out = { .tokens = test_alloc(capacity, sizeof(*out.tokens)),
			    .keys = test_alloc(capacity, sizeof(*out.keys)),
			    .values = test_alloc(capacity, sizeof(*out.values)) };

	require_ok(kvp_seq_read_head(player->seq, layer, head, capacity, out.tokens, *out.keys,
				     *out.values, &out.nr_tokens));
	for (uint32_t i = 0; i < out.nr_tokens; i++)
		require(out.tokens[i].position <
			(i + 1 < out.nr_tokens ? out.tokens[i + 1].position : capacity));
	return out;
}

void head_free(struct head *head)
{
	free(head->tokens);
	free(head->keys);
	free(head->values);
}

static struct kvp_tensor tensor_at(float *row)
{
	return (struct kvp_tensor){ row, sizeof(struct script_token) / sizeof(float), DIM,
				    .dtype = KVP_F32 };
}

static uint32_t count_below(const struct head *head, uint32_t position)
{
	uint32_t count = 0;

	while (count < head->nr_tokens && head->tokens[count].position < position)
		count++;
	return count;
}

static bool has_quantized(const struct head *head)
{
	for (uint32_t i = 0; i < head->nr_tokens; i++)
		if (head->tokens[i].key_bits < 16 || head->tokens[i].value_bits < 16)
			return true;
	return false;
}

static double slack_for(const struct player *player, const struct head *head, uint32_t nr_queries)
{
	struct rig_model model = *player->model;
	double coded = model.kind == RIG_CUDA ? CUDA_QUANTIZED_SLACK : QUANTIZED_SLACK;

	/* With a ratio or codes, an f32 model's tokens are kept as bf16. */
	if (model.dtype == KVP_F32 && head->nr_tokens && head->tokens[0].key_bits < 32)
		model.dtype = KVP_BF16;
	return (has_quantized(head) ? coded : 0) +
	       LARGEST_LOGIT * rig_rounding(&model, nr_queries * GROUP);
}

static void check_mass(const struct head *head, const double *mass, const float *token_mass,
		       uint32_t nr_seen, double slack)
{
	for (uint32_t at = 0, i = 0; at < nr_seen; at++) {
		bool held = i < head->nr_tokens && head->tokens[i].position == at;
		double expected = held ? mass[i++] : 0;

		require_msg(fabs(token_mass[at] - expected) <= (1e-4 + 2 * slack) * expected,
			    "position %u has mass %g, expected %g", at, token_mass[at], expected);
	}
}

/* Leaves what the latest query read. Returns whether other queries may have read other pages. */
static bool drop_skipped(struct head *head)
{
	uint32_t nr_read = 0, flags = 0;

	for (uint32_t i = 0; i < head->nr_tokens; i++) {
		flags |= head->tokens[i].flags;
		if (head->tokens[i].flags & KVP_KEPT_SKIPPED)
			continue;
		head->tokens[nr_read] = head->tokens[i];
		memmove(head->keys[nr_read], head->keys[i], sizeof(*head->keys));
		memmove(head->values[nr_read++], head->values[i], sizeof(*head->values));
	}
	head->nr_tokens = nr_read;
	return flags & KVP_KEPT_ARCHIVED;
}

/* What an archive holds. */
static void restore(const struct player *player, uint32_t layer, uint32_t kv_head,
		    struct head *head)
{
	const struct script_token *written =
		player->script->layers[layer - player->model->layers[layer].shares_back];

	for (uint32_t at = 0; at < head->nr_tokens; at++) {
		head->tokens[at] = (struct kvp_kept_token){ at, .key_bits = 16, .value_bits = 16 };
		memcpy(head->keys[at], written[at].keys[kv_head], sizeof(*head->keys));
		memcpy(head->values[at], written[at].values[kv_head], sizeof(*head->values));
	}
}

static void check_head(const struct player *player, uint32_t layer, uint32_t kv_head,
		       const struct kvp_attend_item *item, const uint32_t *indices)
{
	uint32_t nr_seen = player->nr_tokens + player->step_tokens;
	uint32_t window = player->model->layers[layer].window;
	struct head head = player_read(player, layer, kv_head);
	double *mass = test_alloc(head.nr_tokens, sizeof(*mass));
	float mean[DIM];
	struct reference_row row = { .keys = *head.keys,
				     .values = *head.values,
				     .key_dim = DIM,
				     .value_dim = DIM,
				     .scale = 1 / sqrt(DIM) };

	if (item->token_mass && player_stats(player).archived_tokens)
		restore(player, layer, kv_head, &head);
	for (uint32_t i = 0; !row.stand_in && i < head.nr_tokens; i++)
		if (head.tokens[i].flags & KVP_KEPT_MEAN)
			row.stand_in = memcpy(mean, head.values[i], sizeof(mean));
	row.slack = slack_for(player, &head, item->nr_queries);
	for (uint32_t query = drop_skipped(&head) ? item->nr_queries - 1 : 0;
	     query < item->nr_queries; query++) {
		uint32_t at = indices ? player->nr_tokens + indices[query] :
					nr_seen - item->nr_queries + query;

		if ((indices ? query % SELECTED_STRIDE : query) && at + CHECKED_QUERIES < nr_seen &&
		    !item->token_mass)
			continue;
		row.first = window ? count_below(&head, kvp_excess(at + 1, window)) : 0;
		row.end = count_below(&head, at + 1);
		for (uint32_t q_head = kv_head * GROUP; q_head < (kv_head + 1) * GROUP; q_head++) {
			size_t index = query * Q_HEADS + q_head;

			row.query = player->script->layers[layer][at].queries[q_head];
			reference_check_row(&row, (float *)item->output.data + index * DIM,
					    KVP_FORMAT_F32, item->log_sum_exp[index], mass);
		}
	}
	if (item->token_mass)
		check_mass(&head, mass, item->token_mass + kv_head * nr_seen, nr_seen, row.slack);
	free(mass);
	head_free(&head);
}

/* @tokens are those of the step at @indices or, without any, the newest. */
static void attend_with(const struct player *player, uint32_t layer, struct script_token *tokens,
			const uint32_t *indices, uint32_t nr_queries, float *token_mass)
{
	struct kvp_attend_call call = KVP_INIT(kvp_attend_call, .layer = layer);
	struct kvp_attend_item item = KVP_INIT(
		kvp_attend_item, .seq = player->seq, .nr_queries = nr_queries,
		.queries = tensor_at(*tokens->queries),
		.output = { test_alloc(nr_queries, sizeof(float[Q_HEADS][DIM])), .dtype = KVP_F32 },
		.log_sum_exp = test_alloc(nr_queries, sizeof(float[Q_HEADS])),
		.token_mass = token_mass);
	int err;

	while ((err = engine_attend(player->model, &call, &item, 1)) == -ENOMEM && stage.make_room)
		stage.make_room();
	require_ok(err);
	for (uint32_t head = 0; !player->unchecked && head < KV_HEADS; head++)
		check_head(player, layer, head, &item, indices);
	free(item.output.data);
	free(item.log_sum_exp);
}

static void attend(const struct player *player, uint32_t layer, uint32_t nr_queries,
		   float *token_mass)
{
	uint32_t first = player->nr_tokens + player->step_tokens - nr_queries;

	attend_with(player, layer, &player->script->layers[layer][first], NULL, nr_queries,
		    token_mass);
}

static int append(const struct player *player, uint32_t layer, struct script_token *tokens,
		  uint32_t nr_tokens)
{
	struct kvp_append_item item =
		KVP_INIT(kvp_append_item, .nr_tokens = nr_tokens, .seq = player->seq,
			 .keys = tensor_at(*tokens->keys), .values = tensor_at(*tokens->values));

	return engine_append(player->model, layer, &item, 1);
}

int player_run_selected(const struct player *player, uint32_t layer, const uint32_t *indices,
			uint32_t nr_tokens)
{
	struct script_token *tokens = test_alloc(nr_tokens, sizeof(*tokens));
	int err;

	for (uint32_t i = 0; i < nr_tokens; i++)
		tokens[i] = player->script->layers[layer][player->nr_tokens + indices[i]];
	err = append(player, layer, tokens, nr_tokens);
	if (!err)
		attend_with(player, layer, tokens, indices, nr_tokens, NULL);
	free(tokens);
	return err;
}

void player_probe(const struct player *player, uint32_t layer, uint32_t nr_queries)
{
	float token_mass[KV_HEADS * MAX_TOKENS];

	/* An evicted position must be written too. */
	memset(token_mass, 0xff, sizeof(token_mass));
	attend(player, layer, nr_queries, token_mass);
}

int player_begin(struct player *player, uint32_t nr_tokens)
{
	int err;

	require(player->nr_tokens + nr_tokens <= player->script->nr_tokens);
	err = kvp_step_begin(player->seq, nr_tokens, player->script->ids + player->nr_tokens);
	if (!err)
		player->step_tokens = nr_tokens;
	return err;
}

int player_forward(struct player *player, uint32_t nr_tokens)
{
	uint32_t nr_queries;
	int err = player_begin(player, nr_tokens);

	if (err)
		return err;
	require_ok(kvp_step_observed_queries(player->seq, &nr_queries));
	require(nr_queries <= nr_tokens);
	nr_queries = kvp_clamp(CHECKED_QUERIES, nr_queries, nr_tokens);
	for (uint32_t layer = 0; layer < player->model->nr_layers; layer++) {
		struct script_token *first = &player->script->layers[layer][player->nr_tokens];

		if (!player->model->layers[layer].shares_back)
			require_ok(append(player, layer, first, nr_tokens));
		attend(player, layer, nr_queries, NULL);
	}
	return 0;
}

static void end_step(struct player *player, uint32_t nr_gained)
{
	player->nr_tokens += nr_gained;
	player->step_tokens = 0;
}

void player_commit(struct player *player)
{
	require_ok(kvp_step_commit(player->seq));
	end_step(player, player->step_tokens);
}

void player_commit_deferred(struct player *player)
{
	require_ok(kvp_step_commit_deferred(player->seq));
	end_step(player, player->step_tokens);
}

void player_abort(struct player *player)
{
	require_ok(kvp_step_abort(player->seq));
	end_step(player, 0);
}

int player_truncate(struct player *player, uint32_t nr_tokens)
{
	int err = kvp_seq_truncate(player->seq, nr_tokens);

	if (!err)
		player->nr_tokens = nr_tokens;
	return err;
}

void player_step(struct player *player, uint32_t nr_tokens)
{
	require_ok(player_forward(player, nr_tokens));
	player_commit(player);
}

void player_decode(struct player *player, uint32_t nr_steps)
{
	while (nr_steps--)
		player_step(player, 1);
}

struct kvp_seq_stats player_stats(const struct player *player)
{
	struct kvp_seq_stats stats = KVP_INIT(kvp_seq_stats);

	require_ok(kvp_seq_stats(player->seq, &stats));
	return stats;
}
