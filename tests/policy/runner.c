/* runner.c - decode with device tensors, as an engine that waits only to sample. */
#include "tests/policy/runner.h"

#include "pager/pager.h"

/* No part is used twice, but for the garbage at its start. */
#define SLAB_BYTES (8 * MIB)
#define GARBAGE_BYTES (32 * sizeof(struct script_token))

struct runner *runner_open(const struct rig *rig, uint32_t lag)
{
	struct runner *runner = test_alloc(0, sizeof(*runner));
	const struct kvp_guest_ops *ops = rig->guest_ops;

	*runner = (struct runner){ rig, .lag = lag, .used_bytes = GARBAGE_BYTES };
	require_ok(ops->open(0, kvp_error_set, &runner->guest));
	require_ok(ops->alloc(runner->guest, SLAB_BYTES, false, (void **)&runner->device));
	require_ok(ops->alloc(runner->guest, SLAB_BYTES, true, (void **)&runner->pinned));
	memset(runner->pinned, 0xff, GARBAGE_BYTES);
	return runner;
}

void runner_close(struct runner *runner)
{
	const struct kvp_guest_ops *ops = runner->rig->guest_ops;

	ops->free(runner->guest, runner->device, false);
	ops->free(runner->guest, runner->pinned, true);
	ops->close(runner->guest);
	free(runner);
}

static void queue_copy(struct runner *runner, void *to, const void *from, size_t len_bytes)
{
	require_ok(runner->rig->guest_ops->copy(runner->guest, to, from, len_bytes));
}

static struct script_token *take_tokens(struct runner *runner, uint32_t nr_tokens)
{
	void *tokens = runner->device + runner->used_bytes;

	runner->used_bytes += nr_tokens * sizeof(struct script_token);
	require(runner->used_bytes <= SLAB_BYTES);
	return tokens;
}

static struct script_token *send_tokens(struct runner *runner, const struct script_token *tokens,
					uint32_t nr_tokens)
{
	char *pinned = runner->pinned + runner->used_bytes;
	struct script_token *sent = take_tokens(runner, nr_tokens);

	memcpy(pinned, tokens, nr_tokens * sizeof(*tokens));
	queue_copy(runner, sent, pinned, nr_tokens * sizeof(*tokens));
	return sent;
}

static struct kvp_tensor tensor_at(float *row)
{
	return (struct kvp_tensor){ row, sizeof(struct script_token) / sizeof(float), DIM, KVP_F32,
				    KVP_MEMORY_DEVICE };
}

/* Its tensors are destroyed as soon as the stream's order allows. */
static int run_layer(struct runner *runner, const struct player *players, uint32_t nr_players,
		     uint32_t layer)
{
	struct kvp_attend_call call = KVP_INIT(kvp_attend_call, .layer = layer);
	struct kvp_append_item appends[RUNNER_MAX_PLAYERS];
	struct kvp_attend_item attends[RUNNER_MAX_PLAYERS];
	size_t first_byte = runner->used_bytes;
	int err = 0;

	for (uint32_t i = 0; i < nr_players; i++) {
		const struct player *player = &players[i];
		uint32_t nr_tokens = player->step_tokens;
		struct script_token *sent = send_tokens(
			runner, &player->script->layers[layer][player->nr_tokens], nr_tokens);

		appends[i] = (struct kvp_append_item)KVP_INIT(
			kvp_append_item, .nr_tokens = nr_tokens, .seq = player->seq,
			.keys = tensor_at(*sent->keys), .values = tensor_at(*sent->values));
		attends[i] = (struct kvp_attend_item)KVP_INIT(
			kvp_attend_item, .nr_queries = nr_tokens, .seq = player->seq,
			.queries = tensor_at(*sent->queries),
			.output = tensor_at(*take_tokens(runner, nr_tokens)->queries));
	}
	if (!players->model->layers[layer].shares_back)
		err = kvp_append(layer, appends, nr_players);
	if (!err)
		err = kvp_attend(&call, attends, nr_players);
	require(runner->used_bytes - first_byte <= GARBAGE_BYTES);
	queue_copy(runner, runner->device + first_byte, runner->pinned,
		   runner->used_bytes - first_byte);
	return err;
}

int runner_forward(struct runner *runner, struct player *players, uint32_t nr_players,
		   uint32_t nr_tokens)
{
	void *stream = runner->rig->guest_ops->stream(runner->guest);
	struct kvp_backend *backend = runner->rig->pager->backend;
	struct kvp_order order = { KVP_QUEUE_CALLER, .stream = stream };
	int err = 0;

	require(nr_players <= RUNNER_MAX_PLAYERS && runner->nr_steps < MAX_TOKENS);
	for (struct player *player = players; !err && player < players + nr_players; player++) {
		require(player->nr_tokens + nr_tokens <= player->script->nr_tokens);
		require_ok(kvp_seq_set_stream(player->seq, stream));
		err = kvp_step_begin(player->seq, nr_tokens,
				     player->script->ids + player->nr_tokens);
		player->step_tokens = nr_tokens;
	}
	for (uint32_t layer = 0; !err && layer < players->model->nr_layers; layer++)
		err = run_layer(runner, players, nr_players, layer);
	/* A guest has no events, so a fence stands for the one that an engine would record. */
	if (!err && runner->lag)
		err = backend->ops->copy(backend, &order,
					 &(struct kvp_copy){ runner->device, NULL, 16 }, 1);
	runner->fences[runner->nr_steps++] = order.fence;
	return err;
}

void runner_sample(struct runner *runner)
{
	struct kvp_backend *backend = runner->rig->pager->backend;
	uint64_t nr_syncs = rig_stats(runner->rig).host_syncs;

	if (!runner->lag)
		require_ok(runner->rig->guest_ops->wait(runner->guest));
	else if (runner->nr_steps > runner->lag)
		require_ok(backend->ops->wait(backend,
					      runner->fences[runner->nr_steps - 1 - runner->lag]));
	runner->own_syncs += rig_stats(runner->rig).host_syncs - nr_syncs;
}

void runner_decode(struct runner *runner, struct player *players, uint32_t nr_players)
{
	require_ok(runner_forward(runner, players, nr_players, 1));
	for (uint32_t i = 0; i < nr_players; i++)
		player_commit(&players[i]);
	runner_sample(runner);
}

uint64_t runner_syncs(const struct runner *runner)
{
	return rig_stats(runner->rig).host_syncs - runner->own_syncs;
}
