/* epoch.c - an epoch's file gives what was saved for its scope, or is called damaged. */
#include <endian.h>
#include <limits.h>
#include <unistd.h>

#include "blockstore/checksum.h"
#include "daemon/remote/record.h"
#include "tests/fuzz/harness/fuzz.h"

struct layout {
	char magic[8];
	struct kvp_key scope;
	uint64_t number;
	uint8_t owed[KVP_NR_STRIPES / 8];
	uint64_t checksum;
};

static const struct kvp_key scope;
static char dir[] = "/tmp/kvpager-fuzz-XXXXXX";
static char path[PATH_MAX];
static struct layout saved;

static uint64_t checksum_of(const struct layout *record)
{
	return htole64(kvp_checksum(record, offsetof(struct layout, checksum)));
}

static bool is_sound(const struct layout *record)
{
	return !memcmp(record, &saved, offsetof(struct layout, number)) &&
	       record->checksum == checksum_of(record);
}

/* The first byte says whether the checksum is put right, which no mutation would do. */
static void run(struct input input)
{
	bool is_sealed = take_number(&input, 1) & 1;
	struct layout record = { 0 };
	struct kvp_epoch epoch;
	int err;

	memcpy(&record, input.at, kvp_min(input.len_bytes, sizeof(record)));
	if (is_sealed) {
		record.checksum = checksum_of(&record);
		input = (struct input){ (const uint8_t *)&record, sizeof(record) };
	}
	as_file(input.at, input.len_bytes);
	err = kvp_epoch_load(dir, &scope, &epoch);
	if (is_sound(&record)) {
		require(!err && epoch.number == le64toh(record.number));
		require(!memcmp(epoch.owed, record.owed, sizeof(record.owed)));
	} else {
		require(err == -EIO && strstr(kvp_error_message(), "is damaged"));
		require(!epoch.number && !kvp_epoch_nr_owed(&epoch));
	}
}

static void stop(void)
{
	unlink(path);
	rmdir(dir);
}

/* A saved file is the seed. A link to the file in memory then takes its place. */
static void start(void)
{
	const struct kvp_epoch epoch = { .number = 7, .owed = { 0x81 } };
	uint8_t seed[1 + sizeof(saved)] = { 0 };
	FILE *file;

	require(mkdtemp(dir));
	snprintf(path, sizeof(path), "%s/%064d", dir, 0);
	atexit(stop);
	require_ok(kvp_epoch_save(dir, &scope, &epoch));
	file = fopen(path, "r");
	require(file && fread(&saved, sizeof(saved), 1, file) == 1 && !fclose(file));
	require(is_sound(&saved) && le64toh(saved.number) == epoch.number);
	require(!unlink(path) && !symlink(as_file("", 0), path));
	memcpy(seed + 1, &saved, sizeof(saved));
	for (; *seed < 2; ++*seed)
		add_seed(seed, sizeof(seed));
}

const struct target epoch_target = {
	.name = "epoch",
	.quick_runs = 1000,
	.max_bytes = 256,
	.start = start,
	.run = run,
};
