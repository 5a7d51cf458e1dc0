/*
 * cache.c - keep track of what a context's sequences hold.
 *
 * Only a sequence that is exactly what decoding its tokens gives may be stored. A context shift
 * leaves positions without a gap, and llama.cpp cannot be asked whether one took place. But it
 * shortens the sequence, so after each decode we compare its length with our own count.
 */
#include "internal.h"

#define DEFAULT_BLOCK_TOKENS 64

static int check_options(struct llama_context *context, const struct kvp_llama_options *options)
{
	const struct llama_model *model = llama_get_model(context);
	uint32_t nr_seqs = llama_n_seq_max(context);

	if (!options->params || !options->weights.len_bytes)
		return kvp_llama_fail(-EINVAL, "the context's params and a digest of the weights "
					       "are required");
	if (!llama_get_memory(context) || llama_model_has_encoder(model) ||
	    llama_model_is_diffusion(model) || !llama_get_causal_attn(context))
		return kvp_llama_fail(-ENOTSUP, "only a causal decoder has prefixes to cache");
	if ((uint32_t)options->spare_seq >= nr_seqs)
		return kvp_llama_fail(-EINVAL, "the spare sequence %d is not below n_seq_max, %u",
				      options->spare_seq, nr_seqs);
	/* llama.cpp aborts on copying a range between buffers. The context is asked, not params. */
	if (options->spare_seq && llama_n_ctx_seq(context) != llama_n_ctx(context))
		return kvp_llama_fail(-EINVAL, "a spare sequence needs a context with kv_unified");
	for (llama_seq_id seq = 0; seq < (llama_seq_id)nr_seqs; seq++)
		if (llama_memory_seq_pos_max(llama_get_memory(context), seq) >= 0)
			return kvp_llama_fail(-EBUSY, "the context is not empty: see sequence %d",
					      seq);
	return 0;
}

static uint32_t choose_block_tokens(const struct kvp_llama *cache, uint32_t wanted)
{
	const struct llama_model *model = llama_get_model(cache->context);
	uint32_t window = (uint32_t)llama_model_n_swa(model);
	uint32_t block_tokens = wanted ? wanted : DEFAULT_BLOCK_TOKENS;

	/* A memory that cannot shift has dropped old tokens, or does not keep them one by one. */
	if (!cache->spare || llama_model_is_recurrent(model) || llama_model_is_hybrid(model) ||
	    !llama_memory_can_shift(cache->memory))
		return 0;
	/* A state leaves out what lies before the window of its last token. */
	if (window && block_tokens & (block_tokens - 1))
		/* A window may be a chunk, as Llama 4's is, and then blocks must divide it. */
		block_tokens = 1u << (31 - __builtin_clz(block_tokens));
	while (window && block_tokens > window)
		block_tokens /= 2;
	return block_tokens;
}

int kvp_llama_open(struct kvp_pager *pager, struct llama_context *context,
		   const struct kvp_llama_options *options, struct kvp_llama **out)
{
	struct kvp_llama *cache;
	int err;

	if (!pager || !context || !options || !out)
		return kvp_llama_fail(-EINVAL, "an argument of kvp_llama_open() is NULL");
	err = check_options(context, options);
	if (err)
		return err;
	cache = calloc(1, sizeof(*cache) + llama_n_seq_max(context) * sizeof(*cache->histories));
	if (!cache)
		return kvp_llama_fail(-ENOMEM, "no memory for a cache");
	cache->context = context;
	cache->memory = llama_get_memory(context);
	cache->spare = options->spare_seq;
	cache->nr_seqs = llama_n_seq_max(context);
	cache->block_tokens = choose_block_tokens(cache, options->block_tokens);
	err = kvp_llama_identify(cache, pager, options);
	if (err) {
		free(cache);
		return err;
	}
	*out = cache;
	return 0;
}

void kvp_llama_close(struct kvp_llama *cache)
{
	if (!cache)
		return;
	kvp_namespace_close(cache->space);
	for (uint32_t seq = 0; seq < cache->nr_seqs; seq++)
		free(cache->histories[seq].tokens);
	free(cache);
}

uint32_t kvp_llama_block_tokens(const struct kvp_llama *cache)
{
	return cache->block_tokens;
}

static bool append(struct kvp_llama_history *history, const llama_token *tokens, uint32_t nr_tokens)
{
	size_t length = (size_t)history->nr_tokens + nr_tokens;

	if (length > history->capacity) {
		llama_token *grown = realloc(history->tokens, 2 * length * sizeof(*grown));

		if (!grown)
			return false;
		history->tokens = grown;
		history->capacity = 2 * length;
	}
	if (nr_tokens)
		memcpy(history->tokens + history->nr_tokens, tokens, nr_tokens * sizeof(*tokens));
	history->nr_tokens += nr_tokens;
	return true;
}

void kvp_llama_note(struct kvp_llama *cache, llama_seq_id seq, const llama_token *tokens,
		    uint32_t nr_tokens)
{
	struct kvp_llama_history *history;

	if ((uint32_t)seq >= cache->nr_seqs)
		return;
	history = &cache->histories[seq];
	history->exact = history->exact &&
			 kvp_llama_length(cache, seq) == (uint64_t)history->nr_tokens + nr_tokens &&
			 append(history, tokens, nr_tokens);
}

static int check_seq(struct kvp_llama *cache, llama_seq_id seq)
{
	if ((uint32_t)seq >= cache->nr_seqs)
		return kvp_llama_fail(-EINVAL, "sequence %d is not below n_seq_max, %u", seq,
				      cache->nr_seqs);
	if (cache->spare && seq == cache->spare)
		return kvp_llama_fail(-EINVAL, "sequence %d is the spare", seq);
	if (cache->spare && kvp_llama_length(cache, cache->spare))
		return kvp_llama_fail(-EBUSY, "the spare sequence %d is in use", cache->spare);
	return 0;
}

int kvp_llama_restore(struct kvp_llama *cache, llama_seq_id seq, const llama_token *prompt,
		      uint32_t nr_tokens, uint32_t *nr_restored)
{
	int err = check_seq(cache, seq);

	*nr_restored = 0;
	if (err)
		return err;
	if (!prompt || !nr_tokens)
		return kvp_llama_fail(-EINVAL, "the prompt is empty");
	kvp_llama_empty(cache, seq);
	err = cache->block_tokens ? kvp_llama_ranges_restore(cache, seq, prompt, nr_tokens) :
				    kvp_llama_snapshot_restore(cache, seq, prompt, nr_tokens);
	*nr_restored = kvp_llama_length(cache, seq);
	cache->histories[seq].nr_tokens = 0;
	cache->histories[seq].exact = true;
	kvp_llama_note(cache, seq, prompt, *nr_restored);
	return err;
}

int kvp_llama_store(struct kvp_llama *cache, llama_seq_id seq, uint32_t *nr_stored)
{
	uint32_t unwanted;
	int err = check_seq(cache, seq);

	if (!nr_stored)
		nr_stored = &unwanted;
	*nr_stored = 0;
	if (err)
		return err;
	kvp_llama_note(cache, seq, NULL, 0);
	if (!cache->histories[seq].exact)
		return kvp_llama_fail(
			-ESTALE, "sequence %d is not a restore followed by the noted tokens", seq);
	return cache->block_tokens ? kvp_llama_ranges_store(cache, seq, nr_stored) :
				     kvp_llama_snapshot_store(cache, seq, nr_stored);
}
