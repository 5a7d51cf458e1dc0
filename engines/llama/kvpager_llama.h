/*
 * kvpager_llama.h - a prefix cache for a llama.cpp context.
 *
 * Compile the .c files of this folder into the program, against its own llama.h.
 *
 *	kvp_llama_restore(cache, seq, prompt, nr_tokens, &nr_restored);
 *	for each batch, of the rest and then of the answer:
 *		decode it;
 *		kvp_llama_note(cache, seq, tokens, nr_tokens);
 *	kvp_llama_store(cache, seq, NULL);
 *
 * Functions return 0 or a negative errno, and kvp_llama_last_error() names the cause.
 * Like its context, a cache is for one thread at a time.
 */
#ifndef KVPAGER_LLAMA_H
#define KVPAGER_LLAMA_H

#include <kvpager.h>
#include <llama.h>

#ifdef __cplusplus
extern "C" {
#endif

#define KVP_LLAMA_DIGEST_BYTES KVP_CHAIN_KEY_BYTES

struct kvp_llama;

/* Why this thread's latest failed call failed. */
const char *kvp_llama_last_error(void);

/* Reads a GGUF file, and its other parts if it is the first of a split model. */
KVP_MUST_CHECK int kvp_llama_digest(const char *path, uint8_t digest[KVP_LLAMA_DIGEST_BYTES]);

struct kvp_llama_options {
	/* Required: what the context was made with. */
	const struct llama_context_params *params;
	/* Required: the model's kvp_llama_digest(), or another digest of its content. */
	struct kvp_bytes weights;
	struct kvp_bytes adapter; /* the same for LoRA adapters and control vectors */
	struct kvp_bytes tenant;
	struct kvp_bytes salt;
	/*
	 * A sequence id that the program leaves to the cache, in a context with kv_unified.
	 * Prompts can then share blocks. 0: none, so sequences are stored whole.
	 */
	llama_seq_id spare_seq;
	uint32_t block_tokens; /* with a window, cut to a power of two within it. 0: 64 */
};

/*
 * Call it while the context is empty, after its adapters are set, and again when they change.
 * It decodes a few tokens. -ENOTSUP for a model that is not a causal decoder.
 */
KVP_MUST_CHECK int kvp_llama_open(struct kvp_pager *pager, struct llama_context *context,
				  const struct kvp_llama_options *options, struct kvp_llama **out);

/* Before the pager is closed. NULL is ignored. */
void kvp_llama_close(struct kvp_llama *cache);

/*
 * 0 if sequences are stored whole: without a spare, and where llama.cpp cannot cut a state into
 * ranges, as with recurrent layers or a sliding window without swa_full. Such a snapshot serves
 * only prompts that continue it.
 */
uint32_t kvp_llama_block_tokens(const struct kvp_llama *cache);

/*
 * Empties @seq, and fills it with the longest cached prefix of @prompt, short of its last token.
 * Damage, a dead daemon or a full context only shorten that. Sets *@nr_restored even on failure.
 */
int kvp_llama_restore(struct kvp_llama *cache, llama_seq_id seq, const llama_token *prompt,
		      uint32_t nr_tokens, uint32_t *nr_restored);

/* After each decode: says which tokens it has appended to @seq, whose restore came first. */
void kvp_llama_note(struct kvp_llama *cache, llama_seq_id seq, const llama_token *tokens,
		    uint32_t nr_tokens);

/*
 * Caches what @seq holds, without waiting for the disk. *@nr_stored, which is optional, is the
 * length of the prefix that is cached now; a full cache or a dead daemon only shortens it.
 *
 * -ESTALE if the sequence is not what decoding the noted tokens gives: it was shifted or cut, or
 * took something else, such as an image. That lasts until its next restore.
 */
int kvp_llama_store(struct kvp_llama *cache, llama_seq_id seq, uint32_t *nr_stored);

#ifdef __cplusplus
}
#endif

#endif
