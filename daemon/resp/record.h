/*
 * record.h - how a RESP key and value lie in the pager. docs/resp.md has the layout, which is
 * frozen.
 *
 * A record is the value and a trailer. The record's length alone tells the two kinds of trailer
 * apart, so a probe says all there is to know of most values.
 */
#ifndef KVP_DAEMON_RESP_RECORD_H
#define KVP_DAEMON_RESP_RECORD_H

#include <stdbool.h>

#include "pager/kvpager.h"

#define KVP_RESP_FOOTER_BYTES 16
#define KVP_RESP_MAX_TRAILER_BYTES (2 * KVP_RESP_FOOTER_BYTES)
#define KVP_RESP_MAX_VALUE_BYTES (KVP_MAX_VALUE_BYTES - KVP_RESP_FOOTER_BYTES)

struct kvp_resp_facts {
	bool exists;
	uint64_t len_bytes;
	uint64_t deadline_ms; /* since 1970. 0: none */
};

uint64_t kvp_resp_wall_ms(void);

/* The namespace of all records, which no kvp_namespace_desc describes. */
int kvp_resp_open_namespace(struct kvp_pager *pager, struct kvp_namespace **out);

/* The name of a key's record is the key and a CR, which follows every argument anyway. */
static inline struct kvp_bytes kvp_resp_record_name(const struct kvp_bytes *arg)
{
	return (struct kvp_bytes){ arg->data, arg->len_bytes + 1 };
}

static inline bool kvp_resp_has_footer(uint64_t record_bytes)
{
	return record_bytes && record_bytes % KVP_RESP_FOOTER_BYTES == 0;
}

/* Whether a copy of its footer is kept as a note, which is quicker to read from the disk. */
static inline bool kvp_resp_is_noted(uint64_t record_bytes)
{
	return kvp_resp_has_footer(record_bytes) && record_bytes > 128u << 10;
}

/* Writes the name of a record's note into @room, of KVP_MAX_KEY_BYTES. */
struct kvp_bytes kvp_resp_note_name(const struct kvp_bytes *record_name, char *room);

/* Returns its length. */
uint32_t kvp_resp_trailer_write(uint8_t *trailer, uint64_t value_bytes, uint64_t deadline_ms);

/* @footer is read only if the record has one. What has expired, or is not understood, is absent. */
struct kvp_resp_facts kvp_resp_record_facts(uint64_t record_bytes, const uint8_t *footer);

#endif
