/*
 * format.h - the store's file, page by page. docs/store-format.md has the reasoning.
 *
 *   file:    root 0 ... root 1 | region 0 | region 1 | ...  (as many as its length holds)
 *   region:  state 0 | payloads -> ... <- directory pages | state 1
 *
 * To read a store: choose a root; for each region choose a state; take the state's own
 * records, and those of its directory pages that it calls live; leave out what the root
 * has invalidated. A record describes one piece of a value. The value exists if pieces
 * with one key and sequence cover it; of two values with one key, the later counts.
 * Whoever has the file open holds flock(LOCK_EX) on it. An empty file is an empty store.
 *
 * Decoders check every bound, and set no error message unless they say so.
 */
#ifndef KVP_BLOCKSTORE_STORE_FORMAT_H
#define KVP_BLOCKSTORE_STORE_FORMAT_H

#include "base/util.h"
#include "blockstore/key.h"

#define KVP_DISK_VERSION 1
#define KVP_DISK_PAGE_BYTES 4096
#define KVP_DISK_HEAD_BYTES (64 * KIB) /* before the first region */
#define KVP_DISK_MIN_REGION_BYTES (32 * KIB)
#define KVP_DISK_MAX_REGION_BYTES (64 * MIB)
#define KVP_DISK_MAX_VALUE_BYTES (256 * MIB)
#define KVP_DISK_RECORD_BYTES 96
#define KVP_DISK_PAGE_RECORDS 42 /* at most, in a directory page */
#define KVP_DISK_STATE_RECORDS 20 /* in a state */
#define KVP_DISK_REGION_RECORDS 16384 /* in all of a region's directory pages */
#define KVP_DISK_TOMBSTONES 120
/* Shorter values are packed, unless they are whole pages. They have one piece. */
#define KVP_DISK_PACK_BYTES (16 * KIB)

/* Ends the namespace's records of a lower sequence. */
struct kvp_disk_tombstone {
	struct kvp_space_id space;
	uint64_t sequence;
};

/* The superblock. */
struct kvp_disk_root {
	uint64_t store_id; /* random */
	uint64_t commit; /* states of a later one do not count */
	uint64_t size_bytes; /* the limit */
	uint64_t next_sequence;
	uint32_t region_bytes;
	uint32_t nr_tombstones;
	struct kvp_disk_tombstone tombstones[KVP_DISK_TOMBSTONES];
};

struct kvp_disk_state {
	uint64_t commit;
	uint64_t generation; /* the sequence at which the region was last started */
	uint32_t region;
	uint32_t end_bytes; /* of the payloads, from the region's start */
	uint32_t nr_pages; /* of its directory */
	uint32_t nr_paged; /* records in those */
	uint32_t nr_records; /* in the state itself, all live */
	uint32_t nr_live; /* in both. Set by decoding. 0: the region is free */
};

struct kvp_disk_directory {
	uint32_t number; /* of the page */
	uint32_t first; /* the number of its first record */
	uint32_t nr_records;
};

struct kvp_disk_record {
	struct kvp_key key;
	struct kvp_space_id space;
	uint64_t sequence; /* of the put */
	uint64_t checksum; /* of this piece */
	uint32_t value_bytes;
	uint32_t start_bytes; /* of this piece in the value: whole pages */
	uint32_t len_bytes;
	uint32_t offset_bytes; /* from the region's start */
	uint32_t time; /* this and the rest are its stamp */
	uint32_t depth;
	uint8_t class;
};

static inline uint64_t kvp_disk_root_offset(unsigned int copy)
{
	return copy ? KVP_DISK_HEAD_BYTES - KVP_DISK_PAGE_BYTES : 0;
}

static inline uint64_t kvp_disk_region_offset(const struct kvp_disk_root *root, uint64_t region)
{
	return KVP_DISK_HEAD_BYTES + region * root->region_bytes;
}

static inline uint64_t kvp_disk_nr_regions(const struct kvp_disk_root *root, uint64_t file_bytes)
{
	return kvp_excess(file_bytes, KVP_DISK_HEAD_BYTES) / root->region_bytes;
}

static inline uint64_t kvp_disk_state_offset(const struct kvp_disk_root *root, uint64_t region,
					     unsigned int copy)
{
	return kvp_disk_region_offset(root, region) +
	       (copy ? root->region_bytes - KVP_DISK_PAGE_BYTES : 0);
}

/* Page 0 is just below state 1, and later pages are further down. */
static inline uint64_t kvp_disk_directory_offset(const struct kvp_disk_root *root, uint64_t region,
						 uint64_t number)
{
	return kvp_disk_state_offset(root, region, 1) - (number + 1) * KVP_DISK_PAGE_BYTES;
}

static inline bool kvp_disk_is_packed(uint64_t value_bytes)
{
	return value_bytes < KVP_DISK_PACK_BYTES && value_bytes % KVP_DISK_PAGE_BYTES;
}

/* Never written, which for a state is no damage. */
bool kvp_disk_is_blank(const void *page);

void kvp_disk_root_encode(const struct kvp_disk_root *root, void *page);

/* -EEXIST if it is not ours, -EBADMSG if it is damaged, -ENOTSUP if too new; with a message. */
int kvp_disk_root_decode(const void *page, struct kvp_disk_root *out);

/*
 * Decodes the root that counts and returns its copy, or fails as above. -ENODATA for a
 * file that is empty, or whose creation was cut short. Pages past its end are given as zeros.
 */
int kvp_disk_root_choose(const void *page0, const void *page1, uint64_t file_bytes,
			 struct kvp_disk_root *out);

bool kvp_disk_is_invalidated(const struct kvp_disk_root *root,
			     const struct kvp_disk_record *record);

/* To encode a state or a directory page: zero it, set its records and live bits, then seal it. */
void kvp_disk_record_encode(const struct kvp_disk_record *record, void *page, uint32_t index);
void kvp_disk_state_set_live(void *page, uint32_t record_number);
void kvp_disk_state_seal(const struct kvp_disk_root *root, const struct kvp_disk_state *state,
			 void *page);
void kvp_disk_directory_seal(const struct kvp_disk_root *root, const struct kvp_disk_state *state,
			     const struct kvp_disk_directory *directory, void *page);

/* Whether it is a sound state of this region, of whatever commit. */
bool kvp_disk_state_decode(const struct kvp_disk_root *root, uint32_t region, const void *page,
			   struct kvp_disk_state *out);

/* Whether it is a sealed state of region 0 of any store: what tells a file without roots. */
bool kvp_disk_is_first_state(const void *page);

/* The commit that a state's header names, even if the rest is torn. 0 if it has no header. */
uint64_t kvp_disk_state_claimed_commit(const struct kvp_disk_root *root, const void *page);

/* Decodes the state that counts and returns its copy. -1 if none does: the region is free. */
int kvp_disk_state_choose(const struct kvp_disk_root *root, uint32_t region, const void *page0,
			  const void *page1, struct kvp_disk_state *out);

/* For the record at index i of a directory page, @record_number is the page's first + i. */
bool kvp_disk_state_is_live(const void *page, uint32_t record_number);

/* Whether it is page @number of that state's directory. A bad page spoils no other. */
bool kvp_disk_directory_decode(const struct kvp_disk_root *root, const struct kvp_disk_state *state,
			       uint32_t number, const void *page, struct kvp_disk_directory *out);

/* @page is the state's or one of its directory's. False if the record is out of bounds. */
bool kvp_disk_record_decode(const struct kvp_disk_root *root, const struct kvp_disk_state *state,
			    const void *page, uint32_t index, struct kvp_disk_record *out);

/* What binds a payload to its key and its put. */
uint64_t kvp_disk_salt(const struct kvp_key *key, uint64_t sequence);

/*
 * The checksum of the part of a value that begins at @start_bytes, a multiple of the page.
 * That of a piece is the sum of those of its parts, however it is cut at pages.
 */
uint64_t kvp_disk_checksum(uint64_t salt, uint64_t start_bytes, const void *data, size_t len_bytes);

#endif
