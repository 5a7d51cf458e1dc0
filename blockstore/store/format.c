/* format.c - encode and decode the store's pages. All fields are little-endian. */
#include "blockstore/store/format.h"

#include <endian.h>
#include <errno.h>

#include "base/error.h"
#include "base/random.h"
#include "blockstore/checksum.h"

#define PAGE KVP_DISK_PAGE_BYTES
#define ROOT_MAGIC "KVPSTORE"
#define STATE_MAGIC "KVPSTATE"
#define DIRECTORY_MAGIC "KVPDIREC"
#define MAGIC_BYTES 8
#define TOMBSTONE_BYTES 32
/* No counter gets here by counting, and none that starts below it can wrap. */
#define MAX_COUNTER (UINT64_C(1) << 62)

/* Byte offsets. */
enum {
	AT_CHECKSUM = 8,
	AT_STORE_ID = 16,
	AT_BODY = 64
};
enum {
	ROOT_VERSION = 24,
	ROOT_FEATURES = 28,
	ROOT_COMMIT = 32,
	ROOT_SIZE = 40
};
enum {
	ROOT_SEQUENCE = 48,
	ROOT_REGION_BYTES = 56,
	ROOT_NR_TOMBSTONES = 60
};
enum {
	AT_GENERATION = 24,
	AT_REGION = 32,
	AT_NR_RECORDS = 36
};
enum {
	STATE_COMMIT = 40,
	STATE_END = 48,
	STATE_NR_PAGES = 52,
	STATE_NR_PAGED = 56
};
enum {
	STATE_BITMAP = PAGE - KVP_DISK_REGION_RECORDS / 8
};
enum {
	DIRECTORY_NUMBER = 40,
	DIRECTORY_FIRST = 44
};
enum {
	RECORD_SPACE = 32,
	RECORD_SEQUENCE = 56,
	RECORD_CHECKSUM = 64,
	RECORD_VALUE_BYTES = 72
};
enum {
	RECORD_START = 76,
	RECORD_LEN = 80,
	RECORD_OFFSET = 84,
	RECORD_STAMP = 88,
	RECORD_TIME = 92
};

_Static_assert(sizeof(struct kvp_key) == RECORD_SPACE, "a key's size is part of the format");
_Static_assert(sizeof(struct kvp_space_id) == 24, "so is a namespace's");
_Static_assert(AT_BODY + KVP_DISK_TOMBSTONES * TOMBSTONE_BYTES <= PAGE, "a root is a page");
_Static_assert(AT_BODY + KVP_DISK_PAGE_RECORDS * KVP_DISK_RECORD_BYTES <= PAGE, "records fit");
_Static_assert(AT_BODY + KVP_DISK_STATE_RECORDS * KVP_DISK_RECORD_BYTES <= STATE_BITMAP,
	       "records end before the bitmap");

static uint32_t get32(const void *base, size_t at)
{
	uint32_t value;

	memcpy(&value, (const char *)base + at, sizeof(value));
	return le32toh(value);
}

static uint64_t get64(const void *base, size_t at)
{
	uint64_t value;

	memcpy(&value, (const char *)base + at, sizeof(value));
	return le64toh(value);
}

static void put32(void *base, size_t at, uint32_t value)
{
	value = htole32(value);
	memcpy((char *)base + at, &value, sizeof(value));
}

static void put64(void *base, size_t at, uint64_t value)
{
	value = htole64(value);
	memcpy((char *)base + at, &value, sizeof(value));
}

static uint64_t page_checksum(const void *page)
{
	return kvp_checksum((const char *)page + AT_STORE_ID, PAGE - AT_STORE_ID);
}

static void seal(void *page, const char *magic, uint64_t store_id)
{
	memcpy(page, magic, MAGIC_BYTES);
	put64(page, AT_STORE_ID, store_id);
	put64(page, AT_CHECKSUM, page_checksum(page));
}

static bool is_sealed(const void *page, const char *magic, uint64_t store_id, uint32_t region)
{
	return !memcmp(page, magic, MAGIC_BYTES) && get64(page, AT_STORE_ID) == store_id &&
	       get32(page, AT_REGION) == region && get64(page, AT_CHECKSUM) == page_checksum(page);
}

bool kvp_disk_is_blank(const void *page)
{
	const char *bytes = page;

	return !bytes[0] && !memcmp(bytes, bytes + 1, PAGE - 1);
}

void kvp_disk_root_encode(const struct kvp_disk_root *root, void *page)
{
	memset(page, 0, PAGE);
	put32(page, ROOT_VERSION, KVP_DISK_VERSION);
	put64(page, ROOT_COMMIT, root->commit);
	put64(page, ROOT_SIZE, root->size_bytes);
	put64(page, ROOT_SEQUENCE, root->next_sequence);
	put32(page, ROOT_REGION_BYTES, root->region_bytes);
	put32(page, ROOT_NR_TOMBSTONES, root->nr_tombstones);
	for (uint32_t i = 0; i < root->nr_tombstones; i++) {
		char *at = (char *)page + AT_BODY + i * TOMBSTONE_BYTES;

		memcpy(at, &root->tombstones[i].space, sizeof(struct kvp_space_id));
		put64(at, sizeof(struct kvp_space_id), root->tombstones[i].sequence);
	}
	seal(page, ROOT_MAGIC, root->store_id);
}

static bool root_is_in_bounds(const void *page)
{
	uint32_t region_bytes = get32(page, ROOT_REGION_BYTES);

	return get32(page, ROOT_VERSION) && region_bytes >= KVP_DISK_MIN_REGION_BYTES &&
	       region_bytes <= KVP_DISK_MAX_REGION_BYTES && !(region_bytes % PAGE) &&
	       get32(page, ROOT_NR_TOMBSTONES) <= KVP_DISK_TOMBSTONES &&
	       get64(page, ROOT_SIZE) >= KVP_DISK_HEAD_BYTES + region_bytes &&
	       get64(page, ROOT_COMMIT) < MAX_COUNTER && get64(page, ROOT_SEQUENCE) < MAX_COUNTER;
}

int kvp_disk_root_decode(const void *page, struct kvp_disk_root *out)
{
	if (memcmp(page, ROOT_MAGIC, MAGIC_BYTES) != 0)
		return kvp_fail(-EEXIST, "it is not a kvpager store");
	if (get64(page, AT_CHECKSUM) != page_checksum(page))
		return kvp_fail(-EBADMSG, "its superblock is damaged");
	if (get32(page, ROOT_VERSION) > KVP_DISK_VERSION)
		return kvp_fail(-ENOTSUP,
				"its format is version %u, and this kvpager knows only %u",
				get32(page, ROOT_VERSION), KVP_DISK_VERSION);
	if (get32(page, ROOT_FEATURES))
		return kvp_fail(-ENOTSUP, "it uses features (%#x) that this kvpager does not know",
				get32(page, ROOT_FEATURES));
	if (!root_is_in_bounds(page))
		return kvp_fail(-EBADMSG, "its superblock is damaged: a field is out of bounds");
	out->store_id = get64(page, AT_STORE_ID);
	out->commit = get64(page, ROOT_COMMIT);
	out->size_bytes = get64(page, ROOT_SIZE);
	out->next_sequence = get64(page, ROOT_SEQUENCE);
	out->region_bytes = get32(page, ROOT_REGION_BYTES);
	out->nr_tombstones = get32(page, ROOT_NR_TOMBSTONES);
	for (uint32_t i = 0; i < out->nr_tombstones; i++) {
		const char *at = (const char *)page + AT_BODY + i * TOMBSTONE_BYTES;

		memcpy(&out->tombstones[i].space, at, sizeof(struct kvp_space_id));
		out->tombstones[i].sequence = get64(at, sizeof(struct kvp_space_id));
	}
	return 0;
}

int kvp_disk_root_choose(const void *page0, const void *page1, uint64_t file_bytes,
			 struct kvp_disk_root *out)
{
	int err1 = kvp_disk_root_decode(page1, out);
	int err0 = kvp_disk_root_decode(page0, out);
	bool second;

	if (err0 == -ENOTSUP)
		return err0;
	/* Creation writes root 0 alone, and syncs it before the file grows. */
	if (err0 && file_bytes <= PAGE && (err0 == -EBADMSG || kvp_disk_is_blank(page0)))
		return kvp_fail(-ENODATA, "it is empty");
	if (err0)
		second = err1 != -EEXIST;
	else
		second = err1 == -ENOTSUP || (!err1 && get64(page1, ROOT_COMMIT) > out->commit);
	if (!second)
		return err0;
	err1 = kvp_disk_root_decode(page1, out);
	return err1 ? err1 : 1;
}

bool kvp_disk_is_invalidated(const struct kvp_disk_root *root, const struct kvp_disk_record *record)
{
	for (uint32_t i = 0; i < root->nr_tombstones; i++)
		if (record->sequence < root->tombstones[i].sequence &&
		    !memcmp(&record->space, &root->tombstones[i].space, sizeof(record->space)))
			return true;
	return false;
}

void kvp_disk_record_encode(const struct kvp_disk_record *record, void *page, uint32_t index)
{
	char *at = (char *)page + AT_BODY + index * KVP_DISK_RECORD_BYTES;

	memcpy(at, &record->key, sizeof(record->key));
	memcpy(at + RECORD_SPACE, &record->space, sizeof(record->space));
	put64(at, RECORD_SEQUENCE, record->sequence);
	put64(at, RECORD_CHECKSUM, record->checksum);
	put32(at, RECORD_VALUE_BYTES, record->value_bytes);
	put32(at, RECORD_START, record->start_bytes);
	put32(at, RECORD_LEN, record->len_bytes);
	put32(at, RECORD_OFFSET, record->offset_bytes);
	put32(at, RECORD_TIME, record->time);
	put32(at, RECORD_STAMP, record->depth << 8 | record->class);
}

bool kvp_disk_record_decode(const struct kvp_disk_root *root, const struct kvp_disk_state *state,
			    const void *page, uint32_t index, struct kvp_disk_record *out)
{
	const char *at = (const char *)page + AT_BODY + index * KVP_DISK_RECORD_BYTES;
	uint64_t end_bytes;

	memcpy(&out->key, at, sizeof(out->key));
	memcpy(&out->space, at + RECORD_SPACE, sizeof(out->space));
	out->sequence = get64(at, RECORD_SEQUENCE);
	out->checksum = get64(at, RECORD_CHECKSUM);
	out->value_bytes = get32(at, RECORD_VALUE_BYTES);
	out->start_bytes = get32(at, RECORD_START);
	out->len_bytes = get32(at, RECORD_LEN);
	out->offset_bytes = get32(at, RECORD_OFFSET);
	out->time = get32(at, RECORD_TIME);
	out->depth = get32(at, RECORD_STAMP) >> 8;
	out->class = (uint8_t)get32(at, RECORD_STAMP);

	end_bytes = (uint64_t)out->start_bytes + out->len_bytes;
	if (!out->len_bytes || end_bytes > out->value_bytes ||
	    out->value_bytes > KVP_DISK_MAX_VALUE_BYTES || out->sequence >= root->next_sequence ||
	    out->offset_bytes < PAGE ||
	    (uint64_t)out->offset_bytes + out->len_bytes > state->end_bytes)
		return false;
	if (kvp_disk_is_packed(out->value_bytes))
		return out->len_bytes == out->value_bytes;
	return !(out->offset_bytes % PAGE) && !(out->start_bytes % PAGE) &&
	       (end_bytes == out->value_bytes || !(end_bytes % PAGE));
}

void kvp_disk_state_set_live(void *page, uint32_t record_number)
{
	((uint8_t *)page)[STATE_BITMAP + record_number / 8] |= 1 << record_number % 8;
}

bool kvp_disk_state_is_live(const void *page, uint32_t record_number)
{
	return ((const uint8_t *)page)[STATE_BITMAP + record_number / 8] >> record_number % 8 & 1;
}

void kvp_disk_state_seal(const struct kvp_disk_root *root, const struct kvp_disk_state *state,
			 void *page)
{
	put64(page, AT_GENERATION, state->generation);
	put32(page, AT_REGION, state->region);
	put32(page, AT_NR_RECORDS, state->nr_records);
	put64(page, STATE_COMMIT, state->commit);
	put32(page, STATE_END, state->end_bytes);
	put32(page, STATE_NR_PAGES, state->nr_pages);
	put32(page, STATE_NR_PAGED, state->nr_paged);
	seal(page, STATE_MAGIC, root->store_id);
}

bool kvp_disk_state_decode(const struct kvp_disk_root *root, uint32_t region, const void *page,
			   struct kvp_disk_state *out)
{
	if (!is_sealed(page, STATE_MAGIC, root->store_id, region))
		return false;
	*out = (struct kvp_disk_state){
		.commit = get64(page, STATE_COMMIT),
		.generation = get64(page, AT_GENERATION),
		.region = region,
		.end_bytes = get32(page, STATE_END),
		.nr_pages = get32(page, STATE_NR_PAGES),
		.nr_paged = get32(page, STATE_NR_PAGED),
		.nr_records = get32(page, AT_NR_RECORDS),
		.nr_live = get32(page, AT_NR_RECORDS),
	};
	for (size_t at = STATE_BITMAP; at < PAGE; at += sizeof(uint64_t))
		if (get64(page, at))
			out->nr_live += __builtin_popcountll(get64(page, at));
	return out->nr_records <= KVP_DISK_STATE_RECORDS &&
	       out->nr_paged <= KVP_DISK_REGION_RECORDS && out->nr_pages <= out->nr_paged &&
	       out->end_bytes >= PAGE && !(out->end_bytes % PAGE) &&
	       out->end_bytes + (out->nr_pages + UINT64_C(1)) * PAGE <= root->region_bytes;
}

bool kvp_disk_is_first_state(const void *page)
{
	return is_sealed(page, STATE_MAGIC, get64(page, AT_STORE_ID), 0);
}

uint64_t kvp_disk_state_claimed_commit(const struct kvp_disk_root *root, const void *page)
{
	if (memcmp(page, STATE_MAGIC, MAGIC_BYTES) != 0 ||
	    get64(page, AT_STORE_ID) != root->store_id)
		return 0;
	return get64(page, STATE_COMMIT);
}

int kvp_disk_state_choose(const struct kvp_disk_root *root, uint32_t region, const void *page0,
			  const void *page1, struct kvp_disk_state *out)
{
	const void *pages[] = { page1, page0 };
	struct kvp_disk_state state;
	int copy = -1;

	for (int i = 0; i < 2; i++) {
		if (kvp_disk_state_decode(root, region, pages[i], &state) &&
		    state.commit <= root->commit && (copy < 0 || state.commit > out->commit)) {
			*out = state;
			copy = !i;
		}
	}
	return copy;
}

void kvp_disk_directory_seal(const struct kvp_disk_root *root, const struct kvp_disk_state *state,
			     const struct kvp_disk_directory *directory, void *page)
{
	put64(page, AT_GENERATION, state->generation);
	put32(page, AT_REGION, state->region);
	put32(page, AT_NR_RECORDS, directory->nr_records);
	put32(page, DIRECTORY_NUMBER, directory->number);
	put32(page, DIRECTORY_FIRST, directory->first);
	seal(page, DIRECTORY_MAGIC, root->store_id);
}

bool kvp_disk_directory_decode(const struct kvp_disk_root *root, const struct kvp_disk_state *state,
			       uint32_t number, const void *page, struct kvp_disk_directory *out)
{
	*out = (struct kvp_disk_directory){
		.number = get32(page, DIRECTORY_NUMBER),
		.first = get32(page, DIRECTORY_FIRST),
		.nr_records = get32(page, AT_NR_RECORDS),
	};
	return is_sealed(page, DIRECTORY_MAGIC, root->store_id, state->region) &&
	       get64(page, AT_GENERATION) == state->generation && out->number == number &&
	       out->nr_records <= KVP_DISK_PAGE_RECORDS &&
	       (uint64_t)out->first + out->nr_records <= state->nr_paged;
}

uint64_t kvp_disk_salt(const struct kvp_key *key, uint64_t sequence)
{
	return kvp_checksum(key, sizeof(*key)) + kvp_mix64(sequence);
}

uint64_t kvp_disk_checksum(uint64_t salt, uint64_t start_bytes, const void *data, size_t len_bytes)
{
	uint64_t sum = 0;

	for (size_t at = 0; at < len_bytes; at += PAGE)
		sum += kvp_mix64(
			kvp_checksum((const char *)data + at, kvp_min(PAGE, len_bytes - at)) ^
			kvp_mix64(salt + start_bytes + at));
	return sum;
}
