/*
 * prompts.c - sequences that share their prefixes through the daemon.
 *
 * A prompt is a system prompt, one of a few conversations that follow it, and a question of its
 * own. Each part is a branch of its history, so any client can tell what any page should hold.
 */
#include <errno.h>

#include "base/random.h"
#include "base/util.h"
#include "tools/crowd/client.h"

#define NR_CONVERSATIONS 4
/* A branch then shows in enough token ids of its first page that no two have the same. */
#define BRANCH_TOKENS 8
#define NEVER_ONE_IN 16

/* From half of @max_tokens up to it. */
static uint32_t part_tokens(uint32_t branch, uint32_t max_tokens)
{
	uint32_t nr_tokens = max_tokens - kvp_mix64(branch) % (max_tokens / 2);

	return nr_tokens - nr_tokens % BRANCH_TOKENS;
}

/* Returns its length. */
static uint32_t draw_prompt(struct kvp_crowd_thread *thread, struct kvp_history *history)
{
	const struct kvp_crowd_config *config = thread->board->config;
	uint32_t system = kvp_mix64(kvp_mix64(config->seed) + kvp_crowd_draw_prompt(thread));
	uint32_t conversation = kvp_mix64((uint64_t)system * NR_CONVERSATIONS +
					  kvp_random_below(&thread->rng, NR_CONVERSATIONS));
	uint32_t nr_tokens = part_tokens(system, config->context / 2);

	kvp_history_branch(history, 0, system);
	kvp_history_branch(history, nr_tokens, conversation);
	nr_tokens += part_tokens(conversation, config->context / 4);
	kvp_history_branch(history, nr_tokens, (uint32_t)kvp_random(&thread->rng));
	nr_tokens += 1 + kvp_random_below(&thread->rng, config->context / 4);
	for (uint32_t i = 0; i < nr_tokens; i++)
		thread->token_ids[i] = kvp_synth_token_id(history, i);
	return nr_tokens;
}

/* Every byte and token id that it holds, and at times its attention. */
static int verify(struct kvp_crowd_thread *thread, const struct kvp_crowd_seq *seq)
{
	const struct kvp_crowd_config *config = thread->board->config;
	const struct kvp_subject subject = { .id = seq->history.segments[0].branch,
					     .seq = seq->seq,
					     .history = &seq->history };
	bool attends = kvp_random_unit(&thread->rng) < config->verify_rate;
	int err = 0;

	for (uint32_t layer = 0; !err && layer < config->geometry.nr_layers; layer++) {
		kvp_seat_begin(thread->seat, KVP_CALL_LOCAL);
		err = (attends ? kvp_verify_layer : kvp_verify_bytes)(&thread->verifier, &subject,
								      layer, KVP_AUDIT_FULL);
	}
	if (!err)
		err = kvp_verify_tokens(&thread->verifier, &subject);
	kvp_seat_end(thread->seat, thread->board);
	return err;
}

/* What it matched or published long ago must not have changed under it. */
static int renew(struct kvp_crowd_thread *thread, struct kvp_crowd_seq *seq)
{
	const struct kvp_crowd_config *config = thread->board->config;
	bool audits = seq->seq && !config->wrong_token &&
		      kvp_random_unit(&thread->rng) < config->verify_rate;
	int err = audits ? verify(thread, seq) : 0;

	kvp_seat_begin(thread->seat, KVP_CALL_LOCAL);
	kvp_seq_free(seq->seq);
	seq->seq = NULL;
	if (!err)
		err = kvp_seq_create(thread->session->model, NULL, &seq->seq);
	if (!err)
		err = kvp_seq_set_namespace(seq->seq, thread->session->shared);
	kvp_seat_end(thread->seat, thread->board);
	return err;
}

static int match(struct kvp_crowd_thread *thread, struct kvp_crowd_seq *seq, uint32_t nr_tokens)
{
	const struct kvp_prompt prompt =
		KVP_INIT(kvp_prompt, .nr_tokens = nr_tokens, .token_ids = thread->token_ids);
	uint32_t *nr_matched = &seq->history.nr_tokens;
	int err;

	kvp_seat_begin(thread->seat, KVP_CALL_MATCH);
	err = kvp_seq_match(seq->seq, &prompt, nr_matched);
	kvp_seat_end(thread->seat, thread->board);
	if (err)
		return err;
	if (*nr_matched >= nr_tokens)
		return kvp_fail(-EIO, "%u tokens matched, of a prompt of %u", *nr_matched,
				nr_tokens);
	thread->board->counts[KVP_COUNT_TOKENS_REQUESTED] += nr_tokens;
	thread->board->counts[KVP_COUNT_TOKENS_MATCHED] += *nr_matched;
	return *nr_matched ? verify(thread, seq) : 0;
}

static int append_layer(struct kvp_crowd_thread *thread, struct kvp_seq *seq, struct kvp_span rest)
{
	const struct kvp_crowd_config *config = thread->board->config;
	struct kvp_piece *piece = &thread->piece;
	struct kvp_span part;
	int err = 0;

	while (!err && kvp_span_next(&rest, piece, &part)) {
		kvp_synth_fill(&config->geometry, &part, piece);
		if (config->wrong_token && !part.first)
			*(uint8_t *)piece->keys.data ^= 1;
		kvp_seat_begin(thread->seat, KVP_CALL_LOCAL);
		err = kvp_seq_append(seq, part.layer, part.nr_tokens, &piece->keys, &piece->values);
	}
	return err;
}

static int append_rest(struct kvp_crowd_thread *thread, struct kvp_crowd_seq *seq, uint32_t end)
{
	const struct kvp_geometry *geometry = &thread->board->config->geometry;
	struct kvp_span rest = { .history = &seq->history,
				 .first = seq->history.nr_tokens,
				 .nr_tokens = end - seq->history.nr_tokens,
				 .nr_heads = geometry->nr_kv_heads };
	int err;

	kvp_seat_begin(thread->seat, KVP_CALL_LOCAL);
	err = kvp_step_begin(seq->seq, rest.nr_tokens, thread->token_ids + rest.first);
	for (; !err && rest.layer < geometry->nr_layers; rest.layer++)
		err = append_layer(thread, seq->seq, rest);
	if (!err)
		err = kvp_step_commit(seq->seq);
	kvp_seat_end(thread->seat, thread->board);
	seq->history.nr_tokens = end;
	return err;
}

static int publish(struct kvp_crowd_thread *thread, const struct kvp_crowd_seq *seq)
{
	bool over = !kvp_random_below(&thread->rng, NEVER_ONE_IN);
	int err;

	kvp_seat_begin(thread->seat, KVP_CALL_PUBLISH);
	err = kvp_seq_publish(seq->seq, seq->history.nr_tokens,
			      over ? KVP_REUSE_NEVER : KVP_REUSE_UNKNOWN, NULL);
	kvp_seat_end(thread->seat, thread->board);
	return err;
}

int kvp_crowd_serve_prompt(struct kvp_crowd_thread *thread)
{
	struct kvp_crowd_seq *seq =
		&thread->seqs[kvp_random_below(&thread->rng, thread->board->config->nr_sequences)];
	int err = renew(thread, seq);
	uint32_t nr_tokens = draw_prompt(thread, &seq->history);

	if (!err)
		err = match(thread, seq, nr_tokens);
	if (!err)
		err = append_rest(thread, seq, nr_tokens);
	return err ? err : publish(thread, seq);
}
