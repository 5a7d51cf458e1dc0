/* record.c - write and read the trailers of records. */
#include "daemon/resp/record.h"

#include <assert.h>
#include <endian.h>
#include <string.h>
#include <time.h>

#include "base/util.h"
#include "pager/cache/keys.h"
#include "pager/hosting.h"

#define FOOTER_VERSION 1
#define NOTE_MARK 'n'

/* Little-endian. */
struct footer {
	uint64_t deadline_ms;
	uint32_t value_bytes;
	uint8_t reserved[3]; /* written as zeros, and ignored */
	uint8_t version;
};

static_assert(sizeof(struct footer) == KVP_RESP_FOOTER_BYTES, "the layout is frozen");

uint64_t kvp_resp_wall_ms(void)
{
	struct timespec now;

	clock_gettime(CLOCK_REALTIME, &now);
	return (uint64_t)now.tv_sec * 1000 + now.tv_nsec / 1000000;
}

int kvp_resp_open_namespace(struct kvp_pager *pager, struct kvp_namespace **out)
{
	/* Every other namespace's key is a digest. */
	static const char text[] = "kvpagerd RESP records, version 1";
	const struct kvp_namespace_desc desc =
		KVP_INIT(kvp_namespace_desc, .weights = { "RESP", 4 });
	struct kvp_space_id id;
	struct kvp_key key;
	/* For the id of the tenant that has no name. */
	int err = kvp_key_of_namespace(&desc, &key, &id);

	static_assert(sizeof(text) - 1 == sizeof(key), "the text is the whole key");
	memcpy(key.bytes, text, sizeof(key));
	memcpy(id.digest, text, sizeof(id.digest));
	return err ? err : kvp_namespace_open_key(pager, &key, &id, out);
}

struct kvp_bytes kvp_resp_note_name(const struct kvp_bytes *record_name, char *room)
{
	memcpy(room, record_name->data, record_name->len_bytes);
	room[record_name->len_bytes - 1] = NOTE_MARK;
	return (struct kvp_bytes){ room, record_name->len_bytes };
}

uint32_t kvp_resp_trailer_write(uint8_t *trailer, uint64_t value_bytes, uint64_t deadline_ms)
{
	const struct footer footer = { htole64(deadline_ms), htole32(value_bytes),
				       .version = FOOTER_VERSION };
	uint32_t pad_bytes = kvp_round_up(value_bytes, sizeof(footer)) - value_bytes;

	if (!deadline_ms && !kvp_resp_has_footer(value_bytes + 1)) {
		*trailer = 0;
		return 1;
	}
	memset(trailer, 0, pad_bytes);
	memcpy(trailer + pad_bytes, &footer, sizeof(footer));
	return pad_bytes + sizeof(footer);
}

struct kvp_resp_facts kvp_resp_record_facts(uint64_t record_bytes, const uint8_t *bytes)
{
	struct kvp_resp_facts facts;
	struct footer footer;

	if (!kvp_resp_has_footer(record_bytes))
		return (struct kvp_resp_facts){ record_bytes,
						.len_bytes = kvp_excess(record_bytes, 1) };
	memcpy(&footer, bytes, sizeof(footer));
	facts = (struct kvp_resp_facts){ true, le32toh(footer.value_bytes),
					 le64toh(footer.deadline_ms) };
	if (footer.version != FOOTER_VERSION || facts.len_bytes > record_bytes - sizeof(footer) ||
	    (facts.deadline_ms && facts.deadline_ms <= kvp_resp_wall_ms()))
		return (struct kvp_resp_facts){ 0 };
	return facts;
}
