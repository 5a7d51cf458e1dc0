/* keys.h - derive keys with BLAKE2b-256. docs/store-format.md fixes every byte. Needs no lock. */
#ifndef KVP_PAGER_CACHE_KEYS_H
#define KVP_PAGER_CACHE_KEYS_H

#include "blockstore/key.h"
#include "pager/kvpager.h"

/* Checks a caller's bytes. @name is what the message calls them. */
int kvp_bytes_check(const struct kvp_bytes *bytes, const char *name);

int kvp_key_of_namespace(const struct kvp_namespace_desc *desc, struct kvp_key *key,
			 struct kvp_space_id *id);

/* From a key of the block interface. */
struct kvp_key kvp_key_of_value(const struct kvp_key *space, const struct kvp_bytes *name);

/* What a sequence's chain starts from. */
struct kvp_key kvp_key_of_root(const struct kvp_key *space, const struct kvp_model *model);

/* Folds something other than tokens into a chain. */
struct kvp_key kvp_key_with_extra(const struct kvp_key *parent, uint32_t position,
				  const struct kvp_bytes *extra);
struct kvp_key kvp_key_with_tokens(const struct kvp_key *parent, const int32_t *token_ids,
				   uint32_t nr_tokens);

#endif
