/* lineage.c - keep a sequence's keys and blocks in step with its tables. */
#include "pager/cache/lineage.h"

#include "pager/abi.h"
#include "pager/cache/keys.h"

int kvp_lineage_attach(struct kvp_seq *seq, struct kvp_namespace *space)
{
	seq->lineage = kvp_metadata_alloc(seq->pager, sizeof(*seq->lineage));
	if (!seq->lineage)
		return -ENOMEM;
	seq->lineage->space = kvp_namespace_get(space);
	seq->lineage->generation = space->generation;
	seq->lineage->first_damaged = KVP_NO_PAGE;
	return 0;
}

static int resize_links(struct kvp_seq *seq, uint32_t capacity)
{
	struct kvp_lineage *lineage = seq->lineage;
	int err = kvp_metadata_resize(seq->pager, &lineage->links,
				      lineage->capacity * sizeof(*lineage->links),
				      capacity * sizeof(*lineage->links));

	if (!err)
		lineage->capacity = capacity;
	return err;
}

static int resize_media(struct kvp_seq *seq, uint32_t nr_media)
{
	struct kvp_lineage *lineage = seq->lineage;
	int err = kvp_metadata_resize(seq->pager, &lineage->media,
				      lineage->nr_media * sizeof(*lineage->media),
				      nr_media * sizeof(*lineage->media));

	if (!err)
		lineage->nr_media = nr_media;
	return err;
}

void kvp_lineage_detach(struct kvp_seq *seq)
{
	if (!seq->lineage)
		return;
	resize_links(seq, 0);
	resize_media(seq, 0);
	kvp_namespace_put(seq->lineage->space);
	kvp_metadata_free(seq->pager, seq->lineage, sizeof(*seq->lineage));
	seq->lineage = NULL;
}

uint64_t kvp_lineage_bytes(const struct kvp_seq *seq)
{
	const struct kvp_lineage *lineage = seq->lineage;

	if (!lineage)
		return 0;
	return kvp_metadata_cost(sizeof(*lineage)) +
	       kvp_metadata_cost(lineage->capacity * sizeof(*lineage->links)) +
	       kvp_metadata_cost(lineage->nr_media * sizeof(*lineage->media));
}

uint64_t kvp_lineage_growth(const struct kvp_lineage *lineage, uint32_t nr_links)
{
	return kvp_excess(kvp_metadata_cost(kvp_array_capacity(lineage->capacity, nr_links) *
					    sizeof(*lineage->links)),
			  kvp_metadata_cost(lineage->capacity * sizeof(*lineage->links)));
}

int kvp_lineage_reserve(struct kvp_seq *seq, uint32_t nr_links)
{
	return resize_links(seq, kvp_array_capacity(seq->lineage->capacity, nr_links));
}

int kvp_lineage_fork(struct kvp_seq *child, const struct kvp_seq *parent)
{
	const struct kvp_lineage *from = parent->lineage;
	struct kvp_lineage *to;
	int err;

	if (!from)
		return 0;
	err = kvp_lineage_attach(child, from->space);
	if (!err)
		err = resize_links(child, from->nr_links);
	if (!err)
		err = resize_media(child, from->nr_media);
	if (err)
		return err;
	to = child->lineage;
	to->generation = from->generation;
	to->era = from->era;
	to->nr_backed = from->nr_backed;
	to->nr_published = from->nr_published;
	to->hint = from->hint;
	to->nr_hinted = from->nr_hinted;
	to->first_damaged = from->first_damaged;
	to->borrowed = from->borrowed;
	to->nr_trimmed = from->nr_trimmed;
	for (uint32_t i = 0; i < from->nr_media; i++)
		to->media[i] = from->media[i];
	for (; to->nr_links < from->nr_links; to->nr_links++) {
		to->links[to->nr_links] = from->links[to->nr_links];
		if (to->links[to->nr_links].block)
			kvp_block_get(child, to->links[to->nr_links].block);
	}
	return 0;
}

void kvp_lineage_begin(struct kvp_seq *seq)
{
	if (seq->lineage)
		seq->lineage->generation = seq->lineage->space->generation;
}

static void release(struct kvp_seq *seq, uint32_t index)
{
	struct kvp_link *link = &seq->lineage->links[index];

	if (link->block)
		kvp_block_put(seq, link->block);
	link->block = NULL;
}

void kvp_lineage_truncate(struct kvp_seq *seq, uint32_t nr_tokens)
{
	struct kvp_lineage *lineage = seq->lineage;
	uint32_t nr_links = nr_tokens / seq->model->page_tokens;

	if (!lineage)
		return;
	if (lineage->first_damaged >= kvp_div_up(nr_tokens, seq->model->page_tokens))
		lineage->first_damaged = KVP_NO_PAGE;
	/* A lossy sequence has no links until it publishes. */
	lineage->nr_backed = kvp_min(lineage->nr_backed, nr_links);
	if (lineage->nr_links <= nr_links)
		return;
	while (lineage->nr_links > nr_links)
		release(seq, --lineage->nr_links);
	lineage->nr_published = kvp_min(lineage->nr_published, nr_links);
	lineage->nr_hinted = kvp_min(lineage->nr_hinted, nr_links);
	lineage->nr_trimmed = kvp_min(lineage->nr_trimmed, nr_links);
	kvp_lineage_reserve(seq, nr_links);
}

void kvp_lineage_trim(struct kvp_seq *seq, uint32_t first_page)
{
	struct kvp_lineage *lineage = seq->lineage;

	while (lineage && lineage->nr_trimmed < kvp_min(first_page, lineage->nr_links))
		release(seq, lineage->nr_trimmed++);
}

void kvp_lineage_disown(struct kvp_seq *seq, uint32_t index)
{
	struct kvp_lineage *lineage = seq->lineage;
	struct kvp_block *block;

	if (!lineage)
		return;
	lineage->first_damaged = kvp_min(lineage->first_damaged, index);
	block = index < lineage->nr_links ? lineage->links[index].block :
					    kvp_block_find(seq->pager, &lineage->borrowed);
	if (block)
		kvp_cache_remove(seq->pager, &block->entry);
}

/* The first medium at or after @position. */
static uint32_t find_medium(const struct kvp_lineage *lineage, uint32_t position)
{
	uint32_t low = 0, high = lineage->nr_media;

	while (low < high) {
		uint32_t middle = low + (high - low) / 2;

		if (lineage->media[middle].position < position)
			low = middle + 1;
		else
			high = middle;
	}
	return low;
}

struct kvp_key kvp_lineage_key(const struct kvp_seq *seq, const struct kvp_key *parent,
			       const int32_t *token_ids, uint32_t index)
{
	const struct kvp_lineage *lineage = seq->lineage;
	uint32_t page_tokens = seq->model->page_tokens, first = index * page_tokens;
	struct kvp_key key =
		index ? *parent : kvp_key_of_root(&lineage->space->node.key, seq->model);

	for (uint32_t i = find_medium(lineage, first);
	     i < lineage->nr_media && lineage->media[i].position < first + page_tokens; i++)
		key = kvp_key_with_extra(
			&key, lineage->media[i].position,
			&(struct kvp_bytes){ &lineage->media[i].digest, sizeof(struct kvp_key) });
	return kvp_key_with_tokens(&key, token_ids + first, page_tokens);
}

static int set_namespace(struct kvp_seq *seq, struct kvp_namespace *space)
{
	struct kvp_demand demand = { .metadata_bytes = kvp_metadata_cost(sizeof(*seq->lineage)) };
	int err;

	if (space->pager != seq->pager)
		return kvp_fail(-EINVAL, "the namespace belongs to another pager");
	if (seq->nr_tokens || seq->step_tokens)
		return kvp_fail(-EINVAL, "only an empty sequence can be given a namespace");
	if (seq->lineage) {
		kvp_namespace_get(space);
		kvp_namespace_put(seq->lineage->space);
		seq->lineage->space = space;
		return 0;
	}
	err = kvp_budget_admit(seq->pager, &demand);
	return err ? err : kvp_lineage_attach(seq, space);
}

int kvp_seq_set_namespace(struct kvp_seq *seq, struct kvp_namespace *space)
{
	int err = kvp_abi_require(space, "the namespace");

	if (!err)
		err = kvp_seq_enter(seq);
	return err ? err : kvp_seq_leave(seq, set_namespace(seq, space));
}

/* @digest NULL withdraws it. */
static int set_medium(struct kvp_seq *seq, uint32_t position, const struct kvp_key *digest)
{
	struct kvp_lineage *lineage = seq->lineage;
	uint32_t at = find_medium(lineage, position), nr_later = lineage->nr_media - at;
	bool exists = nr_later && lineage->media[at].position == position;
	struct kvp_demand demand = { .metadata_bytes = kvp_metadata_cost(sizeof(*lineage->media)) };
	int err = 0;

	if (!digest && exists) {
		memmove(lineage->media + at, lineage->media + at + 1,
			(nr_later - 1) * sizeof(*lineage->media));
		return resize_media(seq, lineage->nr_media - 1);
	}
	if (digest && !exists) {
		err = kvp_budget_admit(seq->pager, &demand);
		if (!err)
			err = resize_media(seq, lineage->nr_media + 1);
		if (!err)
			memmove(lineage->media + at + 1, lineage->media + at,
				nr_later * sizeof(*lineage->media));
	}
	if (digest && !err)
		lineage->media[at] = (struct kvp_medium){ *digest, position };
	return err;
}

int kvp_seq_set_media(struct kvp_seq *seq, uint32_t position, const struct kvp_bytes *identity)
{
	struct kvp_key digest = { 0 };
	int err = identity ? kvp_bytes_check(identity, "the identity") : 0;

	if (!err && identity && !identity->len_bytes)
		err = kvp_fail(-EINVAL, "the identity is empty");
	if (err)
		return err;
	if (identity)
		digest = kvp_key_with_extra(&digest, 0, identity);
	err = kvp_seq_enter(seq);
	if (err)
		return err;
	if (!seq->lineage)
		err = kvp_fail(-EINVAL, "the sequence has no namespace");
	else if (position < seq->nr_tokens || position >= KVP_MAX_TOKENS)
		err = kvp_fail(-EINVAL, "media cannot begin at %u in a sequence that has %u tokens",
			       position, seq->nr_tokens);
	return kvp_seq_leave(seq, err ? err : set_medium(seq, position, identity ? &digest : NULL));
}
