/* chain.c - name the prefixes of some tokens, and ask which are cached. */
#include "internal.h"

int kvp_llama_chain_probe(struct kvp_llama *cache, struct kvp_llama_chain *chain,
			  const llama_token *tokens, uint32_t nr_tokens, uint32_t flags)
{
	/* A snapshot may end at any token. */
	uint32_t block_tokens = cache->block_tokens ? cache->block_tokens : 1;
	struct kvp_block_batch batch = KVP_INIT(kvp_block_batch, .op = KVP_BLOCK_PROBE,
						.flags = flags, .space = cache->space);
	int err;

	*chain = (struct kvp_llama_chain){ .nr_blocks = nr_tokens / block_tokens };
	if (!chain->nr_blocks)
		return 0;
	if (chain->nr_blocks > KVP_MAX_BATCH_BLOCKS)
		return kvp_llama_fail(-E2BIG, "%u tokens are too many to cache", nr_tokens);
	chain->keys = calloc(chain->nr_blocks, sizeof(*chain->keys));
	chain->items = calloc(chain->nr_blocks, sizeof(*chain->items));
	if (!chain->keys || !chain->items)
		return kvp_llama_fail(-ENOMEM, "no memory for the keys of %u tokens", nr_tokens);
	err = kvp_chain_keys(NULL, NULL, tokens, nr_tokens, block_tokens, *chain->keys);
	for (uint32_t i = 0; i < chain->nr_blocks; i++)
		chain->items[i] = (struct kvp_block_item)KVP_INIT(
			kvp_block_item, .key = { chain->keys[i], sizeof(kvp_llama_key) });
	batch.items = chain->items;
	batch.nr_items = chain->nr_blocks;
	return kvp_llama_check(err ? err : kvp_blocks_run(&batch));
}

void kvp_llama_chain_free(struct kvp_llama_chain *chain)
{
	free(chain->items);
	free(chain->keys);
}
