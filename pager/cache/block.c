/* block.c - the life of a prefix block. */
#include "pager/cache/block.h"

#include <stdlib.h>

#include "pager/cache/share.h"
#include "pager/ram.h"

static size_t block_bytes(const struct kvp_model *model)
{
	return sizeof(struct kvp_block) + model->nr_streams * sizeof(void *);
}

uint64_t kvp_block_cost(const struct kvp_model *model)
{
	return kvp_metadata_cost(block_bytes(model));
}

uint64_t kvp_block_page_bytes(const struct kvp_model *model)
{
	uint64_t bytes = 0;

	for (uint32_t i = 0; i < model->nr_streams; i++)
		bytes += model->streams[i].class->frame_bytes;
	return bytes;
}

static void keep_frames(struct kvp_pager *pager, struct kvp_block *block, int delta)
{
	for (uint32_t i = 0; i < block->model->nr_streams; i++) {
		struct kvp_frame *frame = block->pages[i]->frame;

		frame->maps += delta;
		kvp_frame_count_keep(pager, frame, delta);
		kvp_frame_settle(pager, frame);
	}
}

static void let_frames_go(struct kvp_pager *pager, struct kvp_block *block)
{
	if (kvp_list_empty(&block->resident_link))
		return;
	kvp_list_remove(&block->resident_link);
	keep_frames(pager, block, -1);
}

/* Pages in swap would have to be read back, and the store does that as well. */
static bool rest(struct kvp_pager *pager, struct kvp_entry *entry)
{
	struct kvp_block *block = container_of(entry, struct kvp_block, entry);
	bool is_resident = true;

	for (uint32_t i = 0; i < block->model->nr_streams; i++) {
		const struct kvp_page *page = block->pages[i];

		if (page->frame && kvp_frame_is_readable(page->frame))
			continue;
		if (!page->in_host)
			return false;
		is_resident = false;
	}
	if (is_resident) {
		keep_frames(pager, block, 1);
		kvp_list_add_tail(&pager->cache->resident, &block->resident_link);
	}
	block->idle = true;
	pager->cache->idle_page_bytes += kvp_block_page_bytes(block->model);
	return true;
}

/* The new user has mapped the frames already. */
static void wake(struct kvp_pager *pager, struct kvp_entry *entry)
{
	struct kvp_block *block = container_of(entry, struct kvp_block, entry);

	let_frames_go(pager, block);
	block->idle = false;
	pager->cache->idle_page_bytes -= kvp_block_page_bytes(block->model);
}

static void destroy(struct kvp_pager *pager, struct kvp_entry *entry)
{
	struct kvp_block *block = container_of(entry, struct kvp_block, entry);
	struct kvp_model *model = block->model;

	if (block->idle)
		wake(pager, entry);
	for (uint32_t i = 0; i < model->nr_streams; i++)
		kvp_page_put(pager, model->streams[i].class, block->pages[i]);
	kvp_cache_uncharge(pager, kvp_block_cost(model));
	free(block);
	kvp_model_put(model);
}

static const struct kvp_entry_ops ops = { .rest = rest, .wake = wake, .destroy = destroy };

const struct kvp_block *kvp_block_of(const struct kvp_entry *entry)
{
	return entry->ops == &ops ? container_of(entry, struct kvp_block, entry) : NULL;
}

static uint64_t carried_bytes(const struct kvp_block *block, uint32_t nr_users)
{
	return nr_users && nr_users == block->nr_carriers ? kvp_block_page_bytes(block->model) : 0;
}

/* For a block that has @nr_users, and is about to have @delta more. */
static void count_user(const struct kvp_seq *seq, struct kvp_block *block, uint32_t nr_users,
		       int delta)
{
	struct kvp_cache *cache = seq->pager->cache;

	cache->carried_bytes -= carried_bytes(block, nr_users);
	block->nr_carriers += seq->hidden ? delta : 0;
	cache->carried_bytes += carried_bytes(block, nr_users + delta);
}

void kvp_block_get(const struct kvp_seq *seq, struct kvp_block *block)
{
	count_user(seq, block, block->entry.users, 1);
	kvp_entry_get(seq->pager, &block->entry);
}

void kvp_block_put(const struct kvp_seq *seq, struct kvp_block *block)
{
	count_user(seq, block, block->entry.users, -1);
	kvp_entry_put(seq->pager, &block->entry);
}

struct kvp_block *kvp_block_create(struct kvp_namespace *space, const struct kvp_key *key,
				   struct kvp_stamp stamp, const struct kvp_seq *seq,
				   uint32_t index)
{
	struct kvp_model *model = seq->model;
	struct kvp_block *block = calloc(1, block_bytes(model));

	if (!block) {
		kvp_system_refused(block_bytes(model));
		return NULL;
	}
	seq->pager->cache_bytes += kvp_block_cost(model);
	block->entry.node.key = *key;
	block->entry.rank.stamp = stamp;
	block->entry.ops = &ops;
	block->entry.len_bytes = kvp_block_page_bytes(model) + kvp_block_cost(model) +
				 model->nr_streams * kvp_metadata_cost(sizeof(struct kvp_page));
	block->model = model;
	model->refs++;
	kvp_list_init(&block->resident_link);
	for (uint32_t i = 0; i < model->nr_streams; i++) {
		block->pages[i] = seq->tables[i].pages[index];
		block->pages[i]->refs++;
		block->fence = kvp_max(block->fence, seq->tables[i].fence);
	}
	count_user(seq, block, 0, 1);
	kvp_cache_add(space, &block->entry);
	return block;
}

uint64_t kvp_cache_reclaim(struct kvp_pager *pager, uint64_t target_bytes)
{
	struct kvp_cache *cache = pager->cache;
	uint64_t former_bytes = pager->kept_bytes;

	while (cache && !kvp_list_empty(&cache->resident) &&
	       former_bytes - pager->kept_bytes < target_bytes) {
		struct kvp_block *oldest =
			kvp_list_first(&cache->resident, struct kvp_block, resident_link);

		if (kvp_host_room(pager) >=
		    pager->outgoing_bytes + kvp_block_page_bytes(oldest->model))
			let_frames_go(pager, oldest);
		else
			kvp_cache_evict(pager);
	}
	return former_bytes - pager->kept_bytes;
}
