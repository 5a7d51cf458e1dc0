/*
 * snapshot.c - store a sequence whole, for memories that cannot be cut into ranges.
 *
 * A state may be larger than a value, so it is stored in pieces, and its tokens' key holds a
 * manifest. Two states of the same tokens may order their cells differently, so the pieces are
 * named by a random id, which keeps two writers' pieces from ever being mixed.
 */
#include <sys/random.h>

#include "internal.h"

#define PIECE_BYTES (16u << 20)

struct manifest {
	uint8_t id[16];
	uint64_t len_bytes;
};

struct piece_key {
	uint8_t id[16];
	uint64_t offset_bytes;
};

/* Whether it succeeded, with a value of exactly that length. */
static bool run(struct kvp_llama *cache, enum kvp_block_op op, struct kvp_bytes key, void *value,
		size_t len_bytes)
{
	struct kvp_segment segment = { value, len_bytes };
	struct kvp_block_item item = KVP_INIT(kvp_block_item, .key = key, .segments = &segment,
					      .nr_segments = value ? 1 : 0);
	struct kvp_block_batch batch = KVP_INIT(kvp_block_batch, .op = op, .space = cache->space,
						.items = &item, .nr_items = 1);

	return !kvp_blocks_run(&batch) && !item.status &&
	       (op == KVP_BLOCK_PUT || item.value_bytes == len_bytes);
}

/* @state is NULL for a probe. */
static bool run_pieces(struct kvp_llama *cache, enum kvp_block_op op,
		       const struct manifest *manifest, uint8_t *state)
{
	struct piece_key key = { .offset_bytes = 0 };

	memcpy(key.id, manifest->id, sizeof(key.id));
	for (; key.offset_bytes < manifest->len_bytes; key.offset_bytes += PIECE_BYTES) {
		uint64_t left_bytes = manifest->len_bytes - key.offset_bytes;

		if (!run(cache, op, (struct kvp_bytes){ &key, sizeof(key) },
			 state ? state + key.offset_bytes : NULL,
			 left_bytes < PIECE_BYTES ? left_bytes : PIECE_BYTES))
			return false;
	}
	return true;
}

/* Whether the manifest and all its pieces are cached. */
static bool find(struct kvp_llama *cache, struct kvp_bytes key, struct manifest *manifest)
{
	return run(cache, KVP_BLOCK_GET, key, manifest, sizeof(*manifest)) &&
	       run_pieces(cache, KVP_BLOCK_PROBE, manifest, NULL);
}

static bool load(struct kvp_llama *cache, llama_seq_id seq, struct kvp_bytes key,
		 uint32_t nr_tokens)
{
	struct manifest manifest = { .len_bytes = 0 };
	uint8_t *state;
	bool loaded;

	if (!find(cache, key, &manifest) || !manifest.len_bytes)
		return false;
	state = malloc(manifest.len_bytes);
	loaded = state && run_pieces(cache, KVP_BLOCK_GET, &manifest, state) &&
		 llama_state_seq_set_data(cache->context, state, manifest.len_bytes, seq) &&
		 kvp_llama_length(cache, seq) == nr_tokens;
	free(state);
	if (!loaded)
		kvp_llama_empty(cache, seq);
	return loaded;
}

int kvp_llama_snapshot_restore(struct kvp_llama *cache, llama_seq_id seq, const llama_token *prompt,
			       uint32_t nr_tokens)
{
	struct kvp_llama_chain chain;
	/* Such a state cannot be cut back, so it must end before the last token. */
	int err = kvp_llama_chain_probe(cache, &chain, prompt, nr_tokens - 1, KVP_BLOCKS_PEEK);

	for (uint32_t length = chain.nr_blocks; !err && length; length--) {
		const struct kvp_block_item *item = &chain.items[length - 1];

		if (!item->status && load(cache, seq, item->key, length))
			break;
	}
	kvp_llama_chain_free(&chain);
	return err;
}

static int save(struct kvp_llama *cache, llama_seq_id seq, struct kvp_bytes key, size_t len_bytes,
		bool *saved)
{
	struct manifest manifest = { .len_bytes = len_bytes };
	uint8_t *state;
	int err = 0;

	if (getrandom(manifest.id, sizeof(manifest.id), 0) != sizeof(manifest.id))
		return kvp_llama_fail(-EIO, "getrandom() failed: %s", strerror(errno));
	state = malloc(len_bytes);
	if (!state)
		return kvp_llama_fail(-ENOMEM, "no memory for a state of %zu bytes", len_bytes);
	if (llama_state_seq_get_data(cache->context, state, len_bytes, seq) != len_bytes)
		err = kvp_llama_fail(-EIO, "llama.cpp could not save sequence %d", seq);
	*saved = !err && run_pieces(cache, KVP_BLOCK_PUT, &manifest, state) &&
		 run(cache, KVP_BLOCK_PUT, key, &manifest, sizeof(manifest));
	free(state);
	return err;
}

static bool grows_evenly(const struct kvp_llama *cache)
{
	return !llama_model_n_swa(llama_get_model(cache->context)) &&
	       llama_memory_can_shift(cache->memory);
}

int kvp_llama_snapshot_store(struct kvp_llama *cache, llama_seq_id seq, uint32_t *nr_stored)
{
	const struct kvp_llama_history *history = &cache->histories[seq];
	size_t len_bytes = llama_state_seq_get_size(cache->context, seq);
	struct manifest manifest = { .len_bytes = 0 };
	struct kvp_llama_chain chain;
	bool cached = false;
	int err;

	if (!history->nr_tokens)
		return 0;
	if (grows_evenly(cache) && len_bytes != kvp_llama_state_bytes(cache, history->nr_tokens))
		return kvp_llama_fail(-ESTALE, "sequence %d does not hold each position once", seq);
	err = kvp_llama_chain_probe(cache, &chain, history->tokens, history->nr_tokens,
				    KVP_BLOCKS_PEEK);
	if (!err) {
		struct kvp_bytes key = chain.items[history->nr_tokens - 1].key;

		cached = find(cache, key, &manifest);
		if (!cached)
			err = save(cache, seq, key, len_bytes, &cached);
	}
	kvp_llama_chain_free(&chain);
	*nr_stored = cached ? history->nr_tokens : 0;
	return err;
}
