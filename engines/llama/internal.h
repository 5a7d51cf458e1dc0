/* internal.h - what the parts of the llama.cpp adapter share. */
#ifndef KVPAGER_LLAMA_INTERNAL_H
#define KVPAGER_LLAMA_INTERNAL_H

#include <errno.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

#include "kvpager_llama.h"

/* The tokens of a sequence. llama.cpp keeps only their positions. */
struct kvp_llama_history {
	llama_token *tokens;
	size_t capacity;
	uint32_t nr_tokens;
	bool exact; /* the sequence holds these and nothing else */
};

struct kvp_llama {
	struct llama_context *context;
	llama_memory_t memory;
	struct kvp_namespace *space;
	llama_seq_id spare;
	uint32_t block_tokens; /* 0: snapshots */
	/* A state's size, which tells whether tokens are missing from it or doubled. */
	size_t fixed_bytes;
	size_t token_bytes;
	uint32_t nr_seqs;
	struct kvp_llama_history histories[];
};

typedef uint8_t kvp_llama_key[KVP_CHAIN_KEY_BYTES];

/* Sets the thread's message, and returns @err. */
int kvp_llama_fail(int err, const char *format, ...) __attribute__((format(printf, 2, 3)));

/* Passes on the result of a call of kvpager's, with its message. */
static inline int kvp_llama_check(int err)
{
	return err ? kvp_llama_fail(err, "%s", kvp_last_error()) : 0;
}

static inline size_t kvp_llama_state_bytes(const struct kvp_llama *cache, uint32_t nr_tokens)
{
	return cache->fixed_bytes + nr_tokens * cache->token_bytes;
}

static inline uint32_t kvp_llama_length(const struct kvp_llama *cache, llama_seq_id seq)
{
	return (uint32_t)(llama_memory_seq_pos_max(cache->memory, seq) + 1);
}

static inline void kvp_llama_empty(struct kvp_llama *cache, llama_seq_id seq)
{
	llama_memory_seq_rm(cache->memory, seq, -1, -1);
}

/* Measures the empty context's states, and opens its namespace. */
int kvp_llama_identify(struct kvp_llama *cache, struct kvp_pager *pager,
		       const struct kvp_llama_options *options);

/* Items that name each whole block of some tokens. */
struct kvp_llama_chain {
	uint32_t nr_blocks;
	kvp_llama_key *keys;
	struct kvp_block_item *items;
};

/* Leaves a status in each item. Free the chain whatever the result. */
int kvp_llama_chain_probe(struct kvp_llama *cache, struct kvp_llama_chain *chain,
			  const llama_token *tokens, uint32_t nr_tokens, uint32_t flags);
void kvp_llama_chain_free(struct kvp_llama_chain *chain);

/* The two forms of a stored sequence. A restore starts from an empty @seq. */
int kvp_llama_ranges_restore(struct kvp_llama *cache, llama_seq_id seq, const llama_token *prompt,
			     uint32_t nr_tokens);
int kvp_llama_ranges_store(struct kvp_llama *cache, llama_seq_id seq, uint32_t *nr_stored);
int kvp_llama_snapshot_restore(struct kvp_llama *cache, llama_seq_id seq, const llama_token *prompt,
			       uint32_t nr_tokens);
int kvp_llama_snapshot_store(struct kvp_llama *cache, llama_seq_id seq, uint32_t *nr_stored);

#endif
