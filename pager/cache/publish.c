/*
 * publish.c - offer a sequence's prefix to the cache.
 *
 * An exact sequence shares its pages. A lossy one is about to change them, so its
 * tokens are copied into a carrier, whose pages become the blocks.
 */
#include "pager/abi.h"
#include "pager/cache/column.h"
#include "pager/cache/hint.h"
#include "pager/cache/relay.h"
#include "pager/cache/share.h"
#include "pager/cache/storage.h"
#include "pager/cache/writer.h"
#include "pager/policy/policy.h"
#include "pager/step.h"

#define RUN_BLOCKS 256

struct publication {
	struct kvp_seq *seq;
	enum kvp_hint hint;
	const struct kvp_backing *backing; /* held, or NULL */
	bool is_retry;
	uint32_t first, end; /* the blocks that it has come to */
	struct kvp_seq *carrier; /* NULL until it is needed, as is the next */
	struct kvp_relay *relay;
};

static bool has_ids(const struct kvp_seq *seq, uint32_t index)
{
	uint32_t page_tokens = seq->model->page_tokens;

	for (uint32_t i = 0; seq->token_ids && i < page_tokens; i++)
		if (seq->token_ids[(size_t)index * page_tokens + i] == KVP_TOKEN_UNKNOWN)
			return false;
	return seq->token_ids;
}

/* Adds links up to @nr_links, as far as tokens have ids. */
static int derive_keys(struct kvp_seq *seq, uint32_t nr_links)
{
	struct kvp_lineage *lineage = seq->lineage;
	struct kvp_demand demand = { .metadata_bytes = kvp_lineage_growth(lineage, nr_links),
				     .for_cache = true };
	uint32_t end = lineage->nr_links;
	int err;

	if (end >= nr_links || !has_ids(seq, end))
		return 0;
	err = kvp_budget_admit(seq->pager, &demand);
	if (!err)
		err = kvp_lineage_reserve(seq, nr_links);
	if (err)
		return err;
	pthread_mutex_unlock(&seq->pager->lock);
	for (; end < nr_links && has_ids(seq, end); end++)
		lineage->links[end] = (struct kvp_link){
			.key = kvp_lineage_key(seq, end ? &lineage->links[end - 1].key : NULL,
					       seq->token_ids, end),
		};
	pthread_mutex_lock(&seq->pager->lock);
	lineage->nr_links = end;
	return 0;
}

/* A policy that quantizes narrows an f32 model's tokens as they are appended. */
static bool has_lost(const struct kvp_seq *seq)
{
	return seq->policy && (seq->policy->history.has_lost ||
			       seq->policy->spec.ladder.formats[0] != seq->model->format);
}

static bool holds_exactly(const struct kvp_seq *seq, uint32_t index)
{
	if (seq->policy)
		return !has_lost(seq);
	for (uint32_t i = 0; i < seq->model->nr_streams; i++)
		if (index < seq->tables[i].first_page)
			return false;
	return index < seq->lineage->first_damaged;
}

static int copy_block(struct publication *publication, uint32_t index, struct kvp_stamp stamp)
{
	struct kvp_seq *seq = publication->seq, *carrier = publication->carrier;
	const struct kvp_model *model = seq->model;
	void *packed;
	int err = 0;

	if (!publication->relay)
		err = kvp_relay_create(seq->pager, kvp_packed_bytes(model), 1, &publication->relay);
	if (err)
		return err;
	packed = publication->relay->slots->buffer.iov_base;
	err = kvp_column_pack(seq, index, packed);
	if (!err)
		err = kvp_step_reserve(carrier, model->page_tokens, NULL);
	if (err)
		return err;
	err = kvp_column_fill(carrier, packed, model->page_tokens);
	kvp_column_commit(carrier, carrier->nr_tokens + (err ? 0 : model->page_tokens));
	if (err)
		return err;
	return kvp_column_seal(carrier, carrier->lineage->nr_links, seq->lineage->links[index].key,
			       stamp);
}

static int need_carrier(struct publication *publication)
{
	int err;

	if (publication->carrier)
		return 0;
	err = kvp_carrier_create(publication->seq, &publication->carrier);
	/* What it holds comes back soon, so a sequence waits rather than be refused. */
	publication->seq->pager->cache->nr_writing += !err;
	return err;
}

/* Has the carrier use the block, so that the writer can read it. */
static int carry_block(struct publication *publication, uint32_t index, struct kvp_stamp stamp)
{
	struct kvp_seq *seq = publication->seq;
	const struct kvp_key *key = &seq->lineage->links[index].key;
	int err = need_carrier(publication);

	if (err)
		return err;
	err = kvp_column_share(publication->carrier, key, seq->model->page_tokens, NULL);
	if (err == -ENOENT && seq->policy && holds_exactly(seq, index))
		err = copy_block(publication, index, stamp);
	return err;
}

/* -ENOENT if the prefix must end before this block. */
static int publish_block(struct publication *publication, uint32_t index, struct kvp_stamp stamp)
{
	struct kvp_seq *seq = publication->seq;
	const struct kvp_key *key = &seq->lineage->links[index].key;
	struct kvp_block *block = kvp_block_find(seq->pager, key);
	bool is_stored =
		publication->backing && publication->backing->confirm(seq->lineage, index, stamp);
	bool is_new = !block && !is_stored;
	bool needs_write = publication->backing && !is_stored && !(block && block->writing);
	int err = 0;

	if (block)
		kvp_entry_stamp(seq->pager, &block->entry, stamp);
	if (publication->hint == KVP_HINT_NEVER || (!block && !holds_exactly(seq, index)))
		return is_new ? -ENOENT : 0;
	if (!block && !seq->policy)
		err = kvp_column_seal(seq, index, *key, stamp);
	if (!err && (needs_write || (is_new && seq->policy)))
		err = carry_block(publication, index, stamp);
	seq->pager->stats.blocks_published += is_new && !err;
	return err;
}

static int publish_run(struct publication *publication, uint32_t first, uint32_t nr_blocks)
{
	struct kvp_seq *seq = publication->seq;
	struct kvp_lineage *lineage = seq->lineage;
	uint64_t parent = first ? kvp_key_hash(&lineage->links[first - 1].key) : 0;
	struct kvp_stamp stamps[RUN_BLOCKS];
	uint64_t hashes[RUN_BLOCKS];

	for (uint32_t i = 0; i < nr_blocks; i++)
		hashes[i] = kvp_key_hash(&lineage->links[first + i].key);
	kvp_learner_admit(seq->pager->cache->learner, first ? &parent : NULL, hashes, nr_blocks,
			  publication->hint, stamps);
	for (uint32_t i = 0; i < nr_blocks; i++) {
		int err = kvp_lineage_is_current(lineage) ?
				  publish_block(publication, first + i, stamps[i]) :
				  -ESTALE;

		publication->end = first + i + 1;
		if (err)
			return err;
		lineage->nr_published = kvp_max(lineage->nr_published, first + i + 1);
		if (publication->hint != KVP_HINT_NONE)
			lineage->nr_hinted = first + i + 1;
	}
	return 0;
}

/* The writer is to see whether the backing is back, and then to send it what it has missed. */
static bool needs_retry(const struct kvp_lineage *lineage, enum kvp_hint hint)
{
	return lineage->space->pager->cache->is_cut_off && lineage->nr_published &&
	       hint != KVP_HINT_NEVER;
}

static bool has_work_behind(const struct publication *publication)
{
	if (!publication->backing)
		return false;
	return (publication->carrier &&
		(publication->carrier->lineage->nr_links || publication->is_retry)) ||
	       (publication->backing->is_hinted_behind && publication->hint != KVP_HINT_NONE &&
		publication->end > publication->first);
}

static int hand_over(struct publication *publication)
{
	struct kvp_seq *carrier = publication->carrier;
	int err = 0;

	kvp_relay_close(publication->relay);
	if (has_work_behind(publication))
		err = kvp_writer_submit(publication->seq->lineage, publication->first,
					publication->end, publication->hint, carrier);
	else if (carrier)
		kvp_seq_destroy(carrier);
	publication->seq->pager->cache->nr_writing -= carrier != NULL;
	return err;
}

/* A hint is for the whole prefix, but is given to each block only once. */
static uint32_t first_to_publish(const struct kvp_lineage *lineage, enum kvp_hint hint)
{
	if (hint == KVP_HINT_NONE)
		return lineage->nr_published;
	return hint == lineage->hint ? lineage->nr_hinted : 0;
}

/* Returns only a failure of the sequence's own pages: the cache may decline anything. */
static int publish(struct kvp_seq *seq, uint32_t nr_blocks, enum kvp_hint hint)
{
	struct kvp_pager *pager = seq->pager;
	struct kvp_lineage *lineage = seq->lineage;
	struct publication publication = { seq, hint, .backing = kvp_backing_get(pager) };
	uint32_t first;
	int err;

	/* Before any sleep, during which a store might be opened. */
	if (lineage->era != pager->cache->era)
		lineage->nr_published = lineage->nr_hinted = lineage->nr_backed = 0;
	lineage->era = pager->cache->era;
	first = publication.first = publication.end = first_to_publish(lineage, hint);
	if (hint != KVP_HINT_NONE) {
		lineage->hint = hint;
		lineage->nr_hinted = first;
	}
	err = derive_keys(seq, nr_blocks);
	nr_blocks = kvp_min(nr_blocks, lineage->nr_links);
	kvp_cache_maintain(pager);
	for (; !err && first < nr_blocks; first += RUN_BLOCKS) {
		err = publish_run(&publication, first, kvp_min(nr_blocks - first, RUN_BLOCKS));
		if (!err && nr_blocks - first > RUN_BLOCKS)
			kvp_cache_pause(pager);
	}
	if (err && err != -ENOENT && err != -ESTALE)
		pager->stats.blocks_declined += kvp_excess(nr_blocks, lineage->nr_published);
	publication.is_retry = needs_retry(lineage, hint) && !need_carrier(&publication);
	/* The next call then tries again. */
	if (hand_over(&publication))
		lineage->nr_published = lineage->nr_hinted = 0;
	if (publication.backing)
		kvp_storage_put(pager);
	return err == -EIO ? err : 0;
}

/* Most decode steps fill no page, and a sequence that has lost something has nothing to add. */
static bool has_news(const struct kvp_seq *seq, uint32_t nr_blocks, enum kvp_hint hint)
{
	const struct kvp_lineage *lineage = seq->lineage;

	seq->pager->cache->backing->refresh(lineage->space);
	if (!kvp_lineage_is_current(lineage))
		return false;
	return lineage->era != seq->pager->cache->era || needs_retry(lineage, hint) ||
	       (nr_blocks > first_to_publish(lineage, hint) &&
		(hint != KVP_HINT_NONE || !has_lost(seq)));
}

int kvp_seq_publish(struct kvp_seq *seq, uint32_t max_tokens, enum kvp_reuse_hint reuse,
		    uint32_t *nr_published)
{
	enum kvp_hint hint;
	uint32_t nr_blocks;
	int err = kvp_hint_import(reuse, &hint);

	if (!err)
		err = kvp_seq_enter(seq);
	if (err)
		return err;
	if (!seq->lineage)
		return kvp_seq_leave(seq, kvp_fail(-EINVAL, "the sequence has no namespace"));
	nr_blocks = kvp_min(max_tokens, seq->nr_tokens) / seq->model->page_tokens;
	err = kvp_seq_check_between_steps(seq, "publish");
	if (!err && has_news(seq, nr_blocks, hint))
		err = publish(seq, nr_blocks, hint);
	if (!err && nr_published)
		*nr_published = kvp_lineage_is_current(seq->lineage) ?
					seq->lineage->nr_published * seq->model->page_tokens :
					0;
	return kvp_seq_leave(seq, err);
}
