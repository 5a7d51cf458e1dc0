/*
 * keys.c - derive keys.
 *
 * Every digest starts with a letter for its purpose, and every field of varying
 * length with that length, so no two different inputs give the same bytes to hash.
 */
#include "pager/cache/keys.h"

#include <endian.h>
#include <sodium.h>

#include "pager/abi.h"
#include "pager/model.h"

typedef crypto_generichash_blake2b_state digest_t;

static void add_number(digest_t *digest, uint64_t number)
{
	number = htole64(number);
	crypto_generichash_blake2b_update(digest, (const void *)&number, sizeof(number));
}

static void add_bytes(digest_t *digest, const struct kvp_bytes *bytes)
{
	add_number(digest, bytes->len_bytes);
	if (bytes->len_bytes)
		crypto_generichash_blake2b_update(digest, bytes->data, bytes->len_bytes);
}

static void begin(digest_t *digest, unsigned char purpose, const struct kvp_key *parent)
{
	crypto_generichash_blake2b_init(digest, NULL, 0, sizeof(struct kvp_key));
	crypto_generichash_blake2b_update(digest, &purpose, 1);
	if (parent)
		crypto_generichash_blake2b_update(digest, parent->bytes, sizeof(*parent));
}

static struct kvp_key finish(digest_t *digest)
{
	struct kvp_key key;

	crypto_generichash_blake2b_final(digest, key.bytes, sizeof(key));
	return key;
}

static int start_library(void)
{
	return sodium_init() < 0 ? kvp_fail(-EIO, "libsodium did not start") : 0;
}

int kvp_bytes_check(const struct kvp_bytes *bytes, const char *name)
{
	if (!bytes->data && bytes->len_bytes)
		return kvp_fail(-EINVAL, "%s has a length but no data", name);
	return 0;
}

static int check_namespace(const struct kvp_namespace_desc *desc)
{
	if (desc->flags)
		return kvp_fail(-EINVAL, "the namespace flags %#x are unknown", desc->flags);
	if (!desc->weights.len_bytes)
		return kvp_fail(-EINVAL, "a namespace needs a fingerprint of the model's weights");
	if (desc->rank >= kvp_max(desc->nr_ranks, 1))
		return kvp_fail(-EINVAL, "there is no rank %u among %u", desc->rank,
				(uint32_t)kvp_max(desc->nr_ranks, 1));
	if (kvp_bytes_check(&desc->weights, "the weights' fingerprint") ||
	    kvp_bytes_check(&desc->adapter, "the adapter's fingerprint") ||
	    kvp_bytes_check(&desc->layout, "the layout") ||
	    kvp_bytes_check(&desc->tenant, "the tenant") ||
	    kvp_bytes_check(&desc->salt, "the salt"))
		return -EINVAL;
	return start_library();
}

int kvp_key_of_namespace(const struct kvp_namespace_desc *desc, struct kvp_key *key,
			 struct kvp_space_id *id)
{
	struct kvp_key tenant;
	digest_t digest;
	int err = check_namespace(desc);

	if (err)
		return err;
	begin(&digest, 'O', NULL);
	add_bytes(&digest, &desc->tenant);
	tenant = finish(&digest);

	begin(&digest, 'N', &tenant);
	add_bytes(&digest, &desc->weights);
	add_bytes(&digest, &desc->adapter);
	add_bytes(&digest, &desc->layout);
	add_bytes(&digest, &desc->salt);
	add_number(&digest, desc->rank);
	add_number(&digest, kvp_max(desc->nr_ranks, 1));
	*key = finish(&digest);
	memcpy(id->tenant, tenant.bytes, sizeof(id->tenant));
	memcpy(id->digest, key->bytes, sizeof(id->digest));
	return 0;
}

struct kvp_key kvp_key_of_value(const struct kvp_key *space, const struct kvp_bytes *name)
{
	digest_t digest;

	begin(&digest, 'V', space);
	add_bytes(&digest, name);
	return finish(&digest);
}

struct kvp_key kvp_key_of_root(const struct kvp_key *space, const struct kvp_model *model)
{
	digest_t digest;

	begin(&digest, 'R', space);
	add_number(&digest, model->format);
	add_number(&digest, model->page_tokens);
	add_number(&digest, model->nr_layers);
	for (const struct kvp_layer *layer = model->layers;
	     layer < model->layers + model->nr_layers; layer++) {
		add_number(&digest, layer->nr_q_heads);
		add_number(&digest, layer->nr_kv_heads);
		add_number(&digest, layer->layout.key_dim);
		add_number(&digest, layer->layout.value_dim);
		add_number(&digest, layer->window);
		add_number(&digest, layer->first_stream);
		if (layer->latent_dim)
			add_number(&digest, layer->latent_dim);
	}
	return finish(&digest);
}

struct kvp_key kvp_key_with_extra(const struct kvp_key *parent, uint32_t position,
				  const struct kvp_bytes *extra)
{
	digest_t digest;

	begin(&digest, 'X', parent);
	add_number(&digest, position);
	add_bytes(&digest, extra);
	return finish(&digest);
}

struct kvp_key kvp_key_with_tokens(const struct kvp_key *parent, const int32_t *token_ids,
				   uint32_t nr_tokens)
{
	uint32_t run[64];
	digest_t digest;

	begin(&digest, 'T', parent);
	add_number(&digest, nr_tokens);
	for (uint32_t done = 0, nr_run; done < nr_tokens; done += nr_run) {
		nr_run = kvp_min(nr_tokens - done, ARRAY_SIZE(run));
		for (uint32_t i = 0; i < nr_run; i++)
			run[i] = htole32(token_ids[done + i]);
		crypto_generichash_blake2b_update(&digest, (const void *)run,
						  nr_run * sizeof(*run));
	}
	return finish(&digest);
}

int kvp_chain_keys(const uint8_t *parent, const struct kvp_bytes *extra, const int32_t *token_ids,
		   uint32_t nr_tokens, uint32_t block_tokens, uint8_t *keys)
{
	struct kvp_key key = { 0 };
	int err;

	if (!block_tokens)
		return kvp_fail(-EINVAL, "a block needs at least one token");
	if (nr_tokens < block_tokens)
		return 0;
	if (kvp_abi_require(token_ids, "token_ids") || kvp_abi_require(keys, "keys") ||
	    (extra && kvp_bytes_check(extra, "extra")))
		return -EINVAL;
	err = start_library();
	if (err)
		return err;
	if (parent)
		memcpy(&key, parent, sizeof(key));
	if (extra)
		key = kvp_key_with_extra(&key, 0, extra);
	for (size_t i = 0; i < nr_tokens / block_tokens; i++) {
		key = kvp_key_with_tokens(&key, token_ids + i * block_tokens, block_tokens);
		memcpy(keys + i * sizeof(key), &key, sizeof(key));
	}
	return 0;
}
