/* value.h - a value in RAM. It is pinned in the heap whenever it is not idle. */
#ifndef KVP_PAGER_VALUES_VALUE_H
#define KVP_PAGER_VALUES_VALUE_H

#include "pager/values/blocks.h"

struct kvp_value {
	struct kvp_record record;
	struct kvp_entry entry;
	uint32_t len_bytes;
	bool published; /* the entry is valid; until then its maker owns it */
	bool writing;
	struct kvp_list extents; /* the bytes of a short one lie here, and on */
};

#define KVP_VALUE_HEADER_BYTES offsetof(struct kvp_value, extents)

static inline bool kvp_value_is_short(uint64_t len_bytes)
{
	return KVP_VALUE_HEADER_BYTES + len_bytes <= KVP_RECORD_MAX_BYTES;
}

/* Whether RAM could hold it, if all else in the cache were gone. */
bool kvp_value_could_fit(const struct kvp_pager *pager, uint64_t len_bytes);

/* Evicts for it if that is enough. NULL if RAM has no room now. May sleep. */
struct kvp_value *kvp_value_create(struct kvp_pager *pager, uint64_t len_bytes);

/* Indexes it in place of any with that key. The caller is still its user. */
void kvp_value_publish(struct kvp_value *value, struct kvp_namespace *space,
		       const struct kvp_key *key, struct kvp_stamp stamp);

/* Ends a use, or discards one that was never published. */
void kvp_value_put(struct kvp_pager *pager, struct kvp_value *value);

struct kvp_value *kvp_value_find(struct kvp_pager *pager, const struct kvp_key *key);

/* Tells the learner of a request for @key alone, and stamps its value in every tier. */
void kvp_values_note_request(struct kvp_pager *pager, const struct kvp_key *key,
			     enum kvp_hint hint);

/* Asks for what using their values will touch, so that the cache misses overlap. */
void kvp_values_prefetch(struct kvp_pager *pager, const struct kvp_key *keys, uint32_t nr_keys);

/* For the heap. */
void kvp_value_moved(struct kvp_record *from, struct kvp_record *to);

/* The rest are for a user, and need no lock. The segments have at least the value's length. */
void kvp_value_copy_in(struct kvp_value *value, const struct kvp_segment *segments);
void kvp_value_copy_out(struct kvp_value *value, const struct kvp_segment *segments);

/*
 * Makes the value @req's segments, with @single as the vector if one element is enough.
 * For a get they include the rest of its last page. Returns whether there was memory.
 */
bool kvp_value_attach(struct kvp_value *value, struct kvp_store_req *req, struct iovec *single);
void kvp_value_detach(struct kvp_store_req *req, const struct iovec *single);

#endif
