/*
 * store.c - a damaged or forged store gives its own bytes or a miss, takes new values, and is
 * clean after one repair.
 *
 * An input is a list of edits to a small store that a real one wrote. Most seal their page again,
 * so that they get past its checksum to the decoders.
 */
#include <endian.h>
#include <fcntl.h>
#include <semaphore.h>
#include <sys/uio.h>
#include <unistd.h>

#include "base/random.h"
#include "blockstore/checksum.h"
#include "blockstore/inspect/amend.h"
#include "blockstore/store/internal.h"
#include "tests/fuzz/harness/fuzz.h"

#define PAGE ((size_t)KVP_DISK_PAGE_BYTES)
#define REGION_BYTES (32 * KIB)
#define MAX_FILE_BYTES MIB
#define NR_STORED 56
#define NR_KEYS (NR_STORED + 4)
#define LONGEST_BYTES 30000
#define RECORDS_AT 64

#define UNSEALED 8
#define WITH_TWIN 16

enum edit {
	SET_BYTE,
	SET_WORD,
	ADD_TO_WORD,
	COPY_RECORD,
	COPY_PAGE,
	CLEAR_PAGE,
	SPOIL_ANYWHERE,
	CUT_FILE,
};

static struct {
	uint8_t bytes[MAX_FILE_BYTES];
	size_t len_bytes;
} original, edited;

/* Of the pages that hold metadata. */
static size_t offsets[32], nr_pages;

struct file {
	struct kvp_medium medium;
	int fd;
};

static void file_submit(struct kvp_medium *medium, struct kvp_io_req *req)
{
	int fd = ((struct file *)medium)->fd;
	uint64_t end = req->offset_bytes;

	for (int i = 0; i < req->nr_iov; i++)
		end += req->iov[i].iov_len;
	require(!(req->offset_bytes % PAGE) && !(end % PAGE) && end <= medium->len_bytes);
	require((req->write ? pwritev : preadv)(fd, req->iov, req->nr_iov,
						(off_t)req->offset_bytes) ==
		(ssize_t)(end - req->offset_bytes));
	req->done(req, 0);
}

static int file_sync(struct kvp_medium *medium)
{
	(void)medium;
	return 0;
}

static int file_resize(struct kvp_medium *medium, uint64_t len_bytes)
{
	if (len_bytes > MAX_FILE_BYTES)
		return -ENOSPC;
	require(!ftruncate(((struct file *)medium)->fd, (off_t)len_bytes));
	medium->len_bytes = len_bytes;
	return 0;
}

static void file_close(struct kvp_medium *medium)
{
	close(((struct file *)medium)->fd);
}

static int open_store(const char *path, struct kvp_store **out)
{
	static const struct kvp_medium_ops ops = { file_submit, file_sync, file_resize,
						   file_close };
	static struct file file;
	const struct kvp_store_config config = { .default_bytes = MAX_FILE_BYTES,
						 .memory_bytes = MIB };
	int fd = open(path, O_RDWR | O_CLOEXEC);

	file = (struct file){ { &ops, path, .len_bytes = lseek(fd, 0, SEEK_END) }, fd };
	return kvp_store_open_on(&config,
				 &(struct kvp_store_tuning){ .region_bytes = REGION_BYTES },
				 &file.medium, out);
}

/* ---- Values ---- */

struct call {
	struct kvp_store_req req;
	sem_t done;
	int err;
};

/* Some span regions, some are whole pages, and the rest fill a page of a directory. */
static size_t length_of(uint32_t id)
{
	return id % 28 == 1 ? LONGEST_BYTES : id % 28 == 2 ? PAGE : 10 + id;
}

static const uint8_t *value_of(uint32_t id)
{
	static uint8_t noise[LONGEST_BYTES + NR_KEYS];

	for (size_t i = noise[0] ? sizeof(noise) : 0; i < sizeof(noise); i++)
		noise[i] = kvp_mix64(i) | !i;
	return noise + id;
}

static void finish(struct kvp_store_req *req, int err)
{
	struct call *call = (struct call *)req;

	call->err = err;
	sem_post(&call->done);
}

/* Returns an error, or the length of a get's value. */
static int64_t ask(struct kvp_store *store, enum kvp_store_op op, uint32_t id, const void *bytes)
{
	const struct iovec segment = { (void *)bytes, length_of(id) };
	struct call call = { .req = { op, .space.digest = { id % 7 == 6 }, .key = { { id, 1 } },
				      .segments = &segment, .nr_segments = 1, .done = finish } };

	/* Most keys of a damaged store are gone, and a probe tells without a turn of its threads.
	 */
	if (op == KVP_STORE_GET && !kvp_store_probe(store, &call.req.key, NULL))
		return -ENOENT;
	sem_init(&call.done, 0, 0);
	kvp_store_submit(store, &call.req);
	while (sem_wait(&call.done))
		;
	return call.err ? call.err : (int64_t)call.req.value_bytes;
}

/* A checksum does not cover the length, so a forged record can cut a value short at a piece. */
static bool is_there(struct kvp_store *store, uint32_t id, bool is_forged)
{
	static uint8_t bytes[LONGEST_BYTES];
	int64_t len_bytes = ask(store, KVP_STORE_GET, id, bytes);

	if (len_bytes == -ENOENT || len_bytes == -EIO || (is_forged && len_bytes == -ERANGE))
		return false;
	require(len_bytes > 0 && (is_forged || len_bytes == (int64_t)length_of(id)));
	require(!memcmp(bytes, value_of(id), len_bytes));
	return true;
}

/* ---- Edits ---- */

static uint8_t *take_page(struct input *input)
{
	return edited.bytes + offsets[take_number(input, 1) % nr_pages];
}

/* The header and the first records are chosen far more often than the rest. */
static uint8_t *take_place(struct input *input, uint8_t *page, size_t unit_bytes)
{
	size_t place = take_number(input, 1), far = place < 192 ? 0 : take_number(input, 1);

	return page + (far * 64 + place) * unit_bytes % PAGE;
}

static uint8_t *take_record(struct input *input, uint8_t *page)
{
	return page + RECORDS_AT +
	       take_number(input, 1) % KVP_DISK_PAGE_RECORDS * KVP_DISK_RECORD_BYTES;
}

static void seal(uint8_t *page, bool with_twin)
{
	uint64_t checksum = htole64(kvp_checksum(page + 16, PAGE - 16));
	size_t at = page - edited.bytes,
	       start = at < KVP_DISK_HEAD_BYTES ? 0 : at - at % REGION_BYTES;
	size_t last = start + (start ? REGION_BYTES : KVP_DISK_HEAD_BYTES) - PAGE;

	memcpy(page + 8, &checksum, sizeof(checksum));
	if (with_twin && (at == start || at == last))
		memcpy(edited.bytes + start + last - at, page, PAGE);
}

/* Returns whether it forged a page. */
static bool apply_edit(struct input *input)
{
	uint8_t how = take_number(input, 1), *page = take_page(input), *place;
	enum edit edit = how % 8;
	uint32_t word;

	switch (edit) {
	case SET_BYTE:
		place = take_place(input, page, 1);
		*place = take_number(input, 1);
		break;
	case SET_WORD:
	case ADD_TO_WORD:
		place = take_place(input, page, sizeof(word));
		memcpy(&word, place, sizeof(word));
		if (edit == SET_WORD)
			word = take_number(input, sizeof(word));
		else
			word += (int8_t)take_number(input, 1) * (how & 32 ? PAGE : 1);
		memcpy(place, &word, sizeof(word));
		break;
	case COPY_RECORD:
		place = take_record(input, page);
		memmove(place, take_record(input, take_page(input)), KVP_DISK_RECORD_BYTES);
		break;
	case COPY_PAGE:
		memmove(page, take_page(input), PAGE);
		return false;
	case CLEAR_PAGE:
		memset(page, how & 32 ? 0xff : 0, PAGE);
		return false;
	case SPOIL_ANYWHERE:
		edited.bytes[take_number(input, 3) % original.len_bytes] ^= 1;
		return false;
	case CUT_FILE:
		edited.len_bytes = take_number(input, 3) % (2 * original.len_bytes);
		return false;
	}
	if (!(how & UNSEALED))
		seal(page, how & WITH_TWIN);
	return !(how & UNSEALED);
}

/* ---- Checks ---- */

/* Returns how many of the first values are there. */
static uint32_t use_store(const char *path, bool is_forged)
{
	struct kvp_store *store;
	uint32_t nr_there = 0;
	bool was_put[NR_KEYS] = { 0 };
	int err = open_store(path, &store);

	require_cause(err);
	if (err)
		return 0;
	for (uint32_t id = 0; id < NR_STORED; id++)
		nr_there += is_there(store, id, is_forged);
	require(ask(store, KVP_STORE_DELETE, 0, NULL) <= 0);
	for (uint32_t id = NR_STORED; id < NR_KEYS; id++)
		was_put[id] = !ask(store, KVP_STORE_PUT, id, value_of(id));
	err = kvp_store_close(store);
	require_cause(err);
	require_ok(open_store(path, &store));
	require(!is_there(store, 0, is_forged));
	for (uint32_t id = NR_STORED; id < NR_KEYS; id++)
		require(is_there(store, id, false) == was_put[id] || is_forged);
	require_cause(kvp_store_close(store));
	return nr_there;
}

/* Returns how many blocks are intact. */
static uint64_t repair(const char *path)
{
	struct kvp_image image;
	struct kvp_survey before = { &image, .check_payloads = true },
			  after = { &image, .pass_records = 32 };
	int err = kvp_image_open(path, KVP_IMAGE_WRITE, &image);

	require_cause(err);
	if (err)
		return 0;
	err = kvp_survey_run(&before);
	require(err == (image.condition == KVP_IMAGE_ROOTLESS ? -EBADMSG : 0));
	if (err)
		require_ok(kvp_amend_purge(&image));
	else if (before.nr_damaged)
		require_ok(kvp_amend_repair(&before));
	require_ok(kvp_survey_run(&after));
	require(!after.nr_damaged && after.nr_blocks == before.nr_blocks);
	kvp_survey_free(&after);
	kvp_survey_free(&before);
	kvp_image_close(&image);
	return before.nr_blocks;
}

static void run(struct input input)
{
	bool repairs = take_number(&input, 1) & 1, is_forged = false;
	uint64_t nr_intact, nr_there;
	const char *path;

	memcpy(edited.bytes, original.bytes, 2 * original.len_bytes);
	edited.len_bytes = original.len_bytes;
	while (input.len_bytes)
		is_forged |= apply_edit(&input);
	path = as_file(edited.bytes, edited.len_bytes);
	nr_intact = repairs ? repair(path) : 0;
	nr_there = use_store(path, is_forged);
	require(!repairs || is_forged || nr_there == nr_intact);
}

static void start(void)
{
	const char *path = as_file("", 0);
	struct kvp_store *store;
	FILE *file;

	require_ok(open_store(path, &store));
	for (uint32_t id = 0; id < NR_STORED; id++)
		require(!ask(store, KVP_STORE_PUT, id, value_of(id)));
	require(!ask(store, KVP_STORE_FLUSH, 0, NULL) && !ask(store, KVP_STORE_DELETE, 3, NULL));
	require(!ask(store, KVP_STORE_INVALIDATE, 6, NULL));
	require_ok(kvp_store_close(store));
	require((file = fopen(path, "re")));
	original.len_bytes = fread(original.bytes, 1, MAX_FILE_BYTES / 2, file);
	require(feof(file) && !fclose(file));
	for (size_t at = 0; at < original.len_bytes; at += PAGE)
		if (!memcmp(original.bytes + at, "KVP", 3))
			offsets[nr_pages++] = at;
	require(memmem(original.bytes, original.len_bytes, "KVPDIREC", 8));
	require(repair(path) == NR_STORED - 1 - NR_STORED / 7);
	for (size_t page = 0; page < nr_pages; page++)
		for (uint8_t repairs = 0; repairs < 2; repairs++)
			add_seed((uint8_t[]){ repairs, WITH_TWIN | ADD_TO_WORD, page,
					      9 + 25 * repairs, 1 },
				 5);
}

const struct target store_target = {
	.name = "store",
	.quick_runs = 200,
	.max_bytes = 48,
	.start = start,
	.run = run,
};
