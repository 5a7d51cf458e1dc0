/*
 * match.c - fill a sequence with the longest cached prefix of a prompt.
 *
 * Blocks are taken in order, each from memory if it is there and else from the backing,
 * whose reads run ahead. Whatever goes wrong with a block ends the match before it.
 */
#include <stdlib.h>

#include "pager/abi.h"
#include "pager/cache/column.h"
#include "pager/cache/hint.h"
#include "pager/cache/relay.h"
#include "pager/cache/share.h"
#include "pager/cache/storage.h"
#include "pager/policy/observe.h"
#include "pager/policy/policy.h"
#include "pager/reclaim.h"
#include "pager/step.h"

/* Between two pauses. */
#define RUN_BLOCKS 256
#define STEP_SHARE 8

struct match {
	struct kvp_seq *seq;
	const struct kvp_prompt *prompt;
	enum kvp_hint hint;
	uint32_t max_tokens;
	uint32_t nr_taken; /* tokens, of which the last may be in an open step */
	uint32_t nr_blocks; /* of the prompt, as are these four */
	struct kvp_key *keys;
	uint64_t *hashes;
	struct kvp_stamp *stamps;
	bool *is_backed;
	uint32_t nr_cached; /* the leading blocks that some tier had at the start */
	uint32_t nr_backed; /* those that the backing had */
	const struct kvp_backing *backing; /* held, or NULL */
	struct kvp_relay *relay; /* NULL until it is needed, as is the next */
	struct kvp_seq *carrier;
};

#define BLOCK_BYTES \
	(sizeof(struct kvp_key) + sizeof(uint64_t) + sizeof(struct kvp_stamp) + sizeof(bool))

static void derive_keys(struct match *match)
{
	pthread_mutex_unlock(&match->seq->pager->lock);
	for (uint32_t i = 0; i < match->nr_blocks; i++) {
		match->keys[i] = kvp_lineage_key(match->seq, i ? &match->keys[i - 1] : NULL,
						 match->prompt->token_ids, i);
		match->hashes[i] = kvp_key_hash(&match->keys[i]);
	}
	pthread_mutex_lock(&match->seq->pager->lock);
}

/* Returns whether nothing overtook the answer, so that a publication can go by it. */
static bool ask_backing(struct match *match)
{
	struct kvp_namespace *space = match->seq->lineage->space;
	const struct kvp_chain prompt = { space, NULL, match->keys, match->nr_blocks, match->hint };
	const struct kvp_cache *cache = space->pager->cache;
	uint64_t era, generation;

	if (!match->backing)
		return false;
	match->backing->refresh(space);
	era = cache->era;
	generation = space->generation;
	match->backing->announce(&prompt, match->stamps, match->is_backed);
	return era == cache->era && generation == space->generation;
}

/* Blocks behind a gap are stamped too: they are whole again once the gap is published. */
static void announce(struct match *match)
{
	struct kvp_pager *pager = match->seq->pager;
	struct kvp_lineage *lineage = match->seq->lineage;
	uint32_t nr_wanted = kvp_div_up(match->max_tokens, match->seq->model->page_tokens);
	bool is_fresh;

	kvp_learner_request(pager->cache->learner, match->hashes, match->nr_blocks, match->hint,
			    match->stamps);
	is_fresh = ask_backing(match);
	kvp_lineage_begin(match->seq);
	lineage->era = pager->cache->era;
	for (uint32_t i = 0; i < match->nr_blocks; i++) {
		struct kvp_entry *entry = kvp_cache_find(pager, &match->keys[i]);

		if (entry)
			kvp_entry_stamp(pager, entry, match->stamps[i]);
		if ((entry || match->is_backed[i]) && match->nr_cached == i && i < nr_wanted)
			match->nr_cached++;
		if (is_fresh && match->is_backed[i] && match->nr_backed == i)
			match->nr_backed++;
	}
}

/* The slot of block @index, with no earlier block's read left in it. */
static int take_slot(struct match *match, uint32_t index, struct kvp_relay_slot **out)
{
	struct kvp_relay_slot *slot;
	int err = 0;

	if (!match->relay)
		err = kvp_relay_create(match->seq->pager, kvp_packed_bytes(match->seq->model),
				       match->backing ? match->nr_cached - index : 1,
				       &match->relay);
	if (err)
		return err;
	slot = &match->relay->slots[index % match->relay->nr_slots];
	if (slot->index != index)
		(void)kvp_relay_wait(slot);
	*out = slot;
	return slot->index != index && slot->busy ? -ETIMEDOUT : 0;
}

static void read_from(struct match *match, uint32_t first)
{
	struct kvp_relay *relay = match->relay;
	struct kvp_relay_order order = { .op = KVP_BLOCK_GET,
					 .hint = match->hint,
					 .space = match->seq->lineage->space,
					 .generation = match->seq->lineage->generation };

	for (uint32_t i = first; i < kvp_min(first + relay->nr_slots, match->nr_cached); i++) {
		struct kvp_relay_slot *slot = &relay->slots[i % relay->nr_slots];

		if (slot->index == i || slot->busy ||
		    (i > first && kvp_block_find(relay->pager, &match->keys[i])))
			continue;
		slot->index = i;
		order.key = &match->keys[i];
		order.parent = i ? order.key - 1 : NULL;
		order.stamp = match->stamps[i];
		kvp_relay_submit(slot, &order);
	}
}

/* Every step rewrites a lossy sequence's tables, so its steps grow with it. */
static int begin_step(struct match *match)
{
	struct kvp_seq *seq = match->seq;
	uint32_t page_tokens = seq->model->page_tokens, first = seq->nr_tokens;
	uint32_t end = kvp_min(match->max_tokens, match->nr_cached * page_tokens);
	uint32_t nr_blocks = 1 + (seq->policy ? first / page_tokens / STEP_SHARE : 0);
	int err;

	do
		err = kvp_step_reserve(seq, kvp_min(nr_blocks * page_tokens, end - first),
				       match->prompt->token_ids + first);
	while (err && (nr_blocks /= 2));
	return err;
}

/* A failure leaves no step open. */
static int append_block(struct match *match, struct kvp_relay_slot *slot, uint32_t nr_tokens)
{
	struct kvp_seq *seq = match->seq;
	int err = seq->step_tokens ? 0 : begin_step(match);

	if (err)
		return err;
	err = kvp_column_fill(seq, slot->buffer.iov_base, nr_tokens);
	match->nr_taken += err ? 0 : nr_tokens;
	if (err || match->nr_taken == kvp_step_end(seq))
		kvp_column_commit(seq, match->nr_taken);
	return err;
}

static int take_from_backing(struct match *match, uint32_t index, uint32_t nr_tokens)
{
	struct kvp_seq *seq = match->seq;
	struct kvp_relay_slot *slot;
	int err = match->backing ? take_slot(match, index, &slot) : -ENOENT;

	if (!err && !kvp_lineage_is_current(seq->lineage))
		err = -ESTALE;
	if (err)
		return err;
	read_from(match, index);
	err = kvp_relay_wait(slot);
	return err ? err : append_block(match, slot, nr_tokens);
}

static int copy_from_memory(struct match *match, uint32_t index, uint32_t nr_tokens)
{
	struct kvp_seq *seq = match->seq;
	struct kvp_relay_slot *slot;
	int err = kvp_block_find(seq->pager, &match->keys[index]) ? take_slot(match, index, &slot) :
								    -ENOENT;

	/* The backing's turn: it is reading into that buffer. */
	if (!err && slot->index == index)
		err = -ENOENT;
	if (!err && !match->carrier)
		err = kvp_carrier_create(seq, &match->carrier);
	if (!err)
		err = kvp_column_share(match->carrier, &match->keys[index], seq->model->page_tokens,
				       NULL);
	if (err)
		return err;
	err = kvp_column_pack(match->carrier, 0, slot->buffer.iov_base);
	kvp_seq_set_length(match->carrier, 0);
	return err ? err : append_block(match, slot, nr_tokens);
}

static int share_from_memory(struct match *match, uint32_t index, uint32_t nr_tokens)
{
	int err = kvp_column_share(match->seq, &match->keys[index], nr_tokens,
				   match->prompt->token_ids + match->nr_taken);

	match->nr_taken = match->seq->nr_tokens;
	return err;
}

static int take_block(struct match *match, uint32_t index)
{
	struct kvp_seq *seq = match->seq;
	struct kvp_stats *stats = &seq->pager->stats;
	uint32_t page_tokens = seq->model->page_tokens;
	uint32_t nr_tokens = kvp_min(page_tokens, match->max_tokens - match->nr_taken);
	int err = (seq->policy ? copy_from_memory : share_from_memory)(match, index, nr_tokens);

	stats->blocks_hit_memory += !err;
	if (err != -ENOENT && err != -EIO)
		return err;
	err = take_from_backing(match, index, nr_tokens);
	stats->blocks_hit_store += !err;
	if (err || seq->policy || nr_tokens < page_tokens)
		return err;
	return kvp_column_seal(seq, index, match->keys[index], match->stamps[index]);
}

static void take_blocks(struct match *match)
{
	struct kvp_seq *seq = match->seq;

	kvp_cache_maintain(seq->pager);
	derive_keys(match);
	match->backing = kvp_backing_get(seq->pager);
	announce(match);
	for (uint32_t i = 0; i < match->nr_cached && !take_block(match, i); i++) {
		kvp_reclaim_note_use(seq);
		if ((i + 1) % RUN_BLOCKS == 0)
			kvp_cache_pause(seq->pager);
	}
	if (seq->step_tokens)
		kvp_column_commit(seq, match->nr_taken);
	if (match->carrier)
		kvp_seq_destroy(match->carrier);
	/* Beyond the match, the engine may append other tokens than the prompt's. */
	seq->lineage->nr_backed =
		kvp_min(match->nr_backed, seq->nr_tokens / seq->model->page_tokens);
	kvp_relay_close(match->relay);
	if (match->backing)
		kvp_storage_put(seq->pager);
}

static void match_prompt(struct match *match)
{
	struct kvp_pager *pager = match->seq->pager;
	uint64_t len_bytes = match->nr_blocks * BLOCK_BYTES;

	if (!len_bytes || kvp_cache_charge(pager, kvp_metadata_cost(len_bytes)))
		return;
	match->keys = calloc(1, len_bytes);
	if (match->keys) {
		match->hashes = (void *)(match->keys + match->nr_blocks);
		match->stamps = (void *)(match->hashes + match->nr_blocks);
		match->is_backed = (void *)(match->stamps + match->nr_blocks);
		take_blocks(match);
	}
	free(match->keys);
	kvp_cache_uncharge(pager, kvp_metadata_cost(len_bytes));
}

static uint32_t match_in_turn(struct kvp_seq *seq, const struct kvp_prompt *prompt,
			      enum kvp_hint hint)
{
	uint32_t page_tokens = seq->model->page_tokens, nr_known = 0;
	uint32_t nr_computed = kvp_max(prompt->nr_computed, 1);
	struct match match = { seq, prompt, .hint = hint };
	struct kvp_stats *stats = &seq->pager->stats;

	while (nr_known < prompt->nr_tokens && prompt->token_ids[nr_known] != KVP_TOKEN_UNKNOWN)
		nr_known++;
	if (seq->policy)
		nr_computed = kvp_max(nr_computed, kvp_observe_prompt(seq, prompt->nr_tokens));
	match.nr_blocks = nr_known / page_tokens;
	match.max_tokens = kvp_excess(prompt->nr_tokens, nr_computed);
	match_prompt(&match);
	/* Nothing of these steps can be taken back, so they need not be spared by pressure. */
	if (seq->policy)
		seq->policy->history.deferred = false;
	stats->tokens_requested += prompt->nr_tokens;
	stats->tokens_reused += seq->nr_tokens;
	stats->blocks_missed +=
		kvp_min(match.nr_blocks, kvp_div_up(match.max_tokens, page_tokens)) -
		kvp_div_up(seq->nr_tokens, page_tokens);
	return seq->nr_tokens;
}

static int check_sequence(const struct kvp_seq *seq)
{
	if (!seq->lineage)
		return kvp_fail(-EINVAL, "the sequence has no namespace");
	if (seq->nr_tokens || seq->step_tokens)
		return kvp_fail(-EINVAL, "only an empty sequence can match a prompt");
	if (seq->pinned)
		return kvp_fail(-EBUSY, "cannot match into a pinned sequence; pin it afterwards");
	return kvp_seq_check_unmapped(seq, "match");
}

int kvp_seq_match(struct kvp_seq *seq, const struct kvp_prompt *given, uint32_t *nr_matched)
{
	struct kvp_prompt prompt;
	enum kvp_hint hint;
	int err = kvp_abi_require(nr_matched, "nr_matched");

	if (!err)
		err = kvp_abi_import(&prompt, sizeof(prompt), given, "kvp_prompt");
	if (!err && prompt.nr_tokens)
		err = kvp_abi_require(prompt.token_ids, "kvp_prompt.token_ids");
	if (!err && prompt.nr_tokens > KVP_MAX_TOKENS)
		err = kvp_fail(-EINVAL, "a prompt of %u tokens passes the limit of %u",
			       prompt.nr_tokens, KVP_MAX_TOKENS);
	if (!err)
		err = kvp_hint_import(prompt.hint, &hint);
	if (!err)
		err = kvp_seq_enter(seq);
	if (err)
		return err;
	err = check_sequence(seq);
	if (!err)
		*nr_matched = match_in_turn(seq, &prompt, hint);
	return kvp_seq_leave(seq, err);
}
