/*
 * ranges.c - store a sequence as blocks of tokens, which prompts share.
 *
 * llama.cpp saves only whole sequences, and a restore erases its destination. So each block
 * passes through the spare. In a unified cache, copying between sequences only relabels cells.
 */
#include "internal.h"

/* A restore reads up to this much at once, so that the disk has several reads to work on. */
#define READ_BYTES (16u << 20)
#define MAX_READ_BLOCKS 32

static int run(struct kvp_llama *cache, enum kvp_block_op op, struct kvp_llama_chain *chain,
	       uint32_t first, uint32_t nr_blocks, uint8_t *states)
{
	size_t block_bytes = kvp_llama_state_bytes(cache, cache->block_tokens);
	struct kvp_segment segments[MAX_READ_BLOCKS];
	struct kvp_block_batch batch = KVP_INIT(
		kvp_block_batch, .op = op, .flags = KVP_BLOCKS_CHAIN, .space = cache->space,
		.items = chain->items + first, .nr_items = nr_blocks);

	if (first)
		batch.parent = chain->items[first - 1].key;
	for (uint32_t i = 0; i < nr_blocks; i++) {
		segments[i] = (struct kvp_segment){ states + i * block_bytes, block_bytes };
		batch.items[i].segments = &segments[i];
		batch.items[i].nr_segments = 1;
	}
	return kvp_llama_check(kvp_blocks_run(&batch));
}

/* Whether the spare has each position of block @index once, in every layer. */
static bool spare_holds(struct kvp_llama *cache, uint32_t index)
{
	uint32_t start = index * cache->block_tokens;

	return llama_memory_seq_pos_min(cache->memory, cache->spare) == (llama_pos)start &&
	       kvp_llama_length(cache, cache->spare) == start + cache->block_tokens &&
	       llama_state_seq_get_size(cache->context, cache->spare) ==
		       kvp_llama_state_bytes(cache, cache->block_tokens);
}

static bool append_block(struct kvp_llama *cache, llama_seq_id seq, uint32_t index,
			 const uint8_t *state, size_t len_bytes)
{
	bool intact = llama_state_seq_set_data(cache->context, state, len_bytes, cache->spare) &&
		      spare_holds(cache, index);

	if (intact)
		llama_memory_seq_cp(cache->memory, cache->spare, seq, -1, -1);
	kvp_llama_empty(cache, cache->spare);
	return intact;
}

static int append_blocks(struct kvp_llama *cache, llama_seq_id seq, struct kvp_llama_chain *chain,
			 uint32_t nr_blocks)
{
	size_t block_bytes = kvp_llama_state_bytes(cache, cache->block_tokens);
	size_t nr_slots = MAX_READ_BLOCKS;
	uint8_t *states;
	int err = 0;

	while (nr_slots > 1 && nr_slots * block_bytes > READ_BYTES)
		nr_slots /= 2;
	states = malloc(nr_slots * block_bytes);
	if (!states)
		return kvp_llama_fail(-ENOMEM, "no memory for blocks of %zu bytes", block_bytes);
	for (uint32_t i = 0; i < nr_blocks; i++) {
		size_t slot = i % nr_slots, nr_left = nr_blocks - i;

		if (!slot)
			err = run(cache, KVP_BLOCK_GET, chain, i,
				  (uint32_t)(nr_left < nr_slots ? nr_left : nr_slots), states);
		/* Nothing may follow a missing block: llama.cpp would attend across the gap. */
		if (err || chain->items[i].status ||
		    !append_block(cache, seq, i, states + slot * block_bytes,
				  chain->items[i].value_bytes))
			break;
	}
	free(states);
	return err;
}

int kvp_llama_ranges_restore(struct kvp_llama *cache, llama_seq_id seq, const llama_token *prompt,
			     uint32_t nr_tokens)
{
	struct kvp_llama_chain chain;
	uint32_t nr_cached = 0;
	int err = kvp_llama_chain_probe(cache, &chain, prompt, nr_tokens, KVP_BLOCKS_CHAIN);

	while (!err && nr_cached < chain.nr_blocks && !chain.items[nr_cached].status)
		nr_cached++;
	if (nr_cached)
		err = append_blocks(cache, seq, &chain, nr_cached);
	kvp_llama_chain_free(&chain);
	/* A state has no logits, so the last token is decoded again. */
	if (kvp_llama_length(cache, seq) == nr_tokens &&
	    !llama_memory_seq_rm(cache->memory, seq, (llama_pos)nr_tokens - 1, -1))
		kvp_llama_empty(cache, seq);
	return err;
}

static int store_block(struct kvp_llama *cache, llama_seq_id seq, struct kvp_llama_chain *chain,
		       uint32_t index, uint8_t *state)
{
	size_t len_bytes = kvp_llama_state_bytes(cache, cache->block_tokens);
	llama_pos start = (llama_pos)(index * cache->block_tokens);
	llama_pos end = start + (llama_pos)cache->block_tokens;

	/* Cached blocks are checked too, since later tokens were computed without what they lack.
	 */
	llama_memory_seq_cp(cache->memory, seq, cache->spare, start, end);
	if (!spare_holds(cache, index))
		return kvp_llama_fail(-ESTALE,
				      "sequence %d does not hold each position from %d "
				      "to %d once",
				      seq, start, end - 1);
	if (!chain->items[index].status)
		return 0;
	if (llama_state_seq_get_data(cache->context, state, len_bytes, cache->spare) != len_bytes)
		return kvp_llama_fail(-EIO, "llama.cpp could not save a block of sequence %d", seq);
	return run(cache, KVP_BLOCK_PUT, chain, index, 1, state);
}

int kvp_llama_ranges_store(struct kvp_llama *cache, llama_seq_id seq, uint32_t *nr_stored)
{
	const struct kvp_llama_history *history = &cache->histories[seq];
	size_t block_bytes = kvp_llama_state_bytes(cache, cache->block_tokens);
	uint8_t *state = malloc(block_bytes);
	struct kvp_llama_chain chain;
	int err;

	if (!state)
		return kvp_llama_fail(-ENOMEM, "no memory for a block of %zu bytes", block_bytes);
	err = kvp_llama_chain_probe(cache, &chain, history->tokens, history->nr_tokens,
				    KVP_BLOCKS_CHAIN | KVP_BLOCKS_PEEK);
	for (uint32_t i = 0; !err && i < chain.nr_blocks; i++) {
		err = store_block(cache, seq, &chain, i, state);
		kvp_llama_empty(cache, cache->spare);
		if (err || chain.items[i].status)
			break;
		*nr_stored += cache->block_tokens;
	}
	kvp_llama_chain_free(&chain);
	free(state);
	return err;
}
