/* stock.c - a real store, stocked through the block interface, for the commands to work on. */
#include "tests/tools/stock.h"

#include <fcntl.h>
#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>

#include "blockstore/store/store.h"

#define MARK_BYTES 16

struct stock *stock_create(const char *suffix)
{
	struct stock *stock = test_alloc(1, sizeof(*stock));

	snprintf(stock->dir, sizeof(stock->dir), "%s/stock-%d%s", test_dir(), getpid(), suffix);
	snprintf(stock->path, sizeof(stock->path), "%s/" KVP_STORE_FILE, stock->dir);
	unlink(stock->path);
	require(!mkdir(stock->dir, 0777) || errno == EEXIST);
	return stock;
}

struct stock *stock_filled(void)
{
	struct stock *stock = stock_create("");

	stock_open(stock, STOCK_BYTES);
	for (uint32_t i = 0; i < STOCK_BLOCKS; i++)
		stock_put(stock, i);
	stock_close(stock);
	return stock;
}

void stock_destroy(struct stock *stock)
{
	stock_close(stock);
	unlink(stock->path);
	require(!rmdir(stock->dir));
	free(stock);
}

/* Namespaces 0 and 1 are one tenant's, so their ids begin alike. */
void stock_open(struct stock *stock, uint64_t store_bytes)
{
	struct kvp_config config = KVP_INIT(kvp_config, .ram_bytes = 64 * MIB, .nr_threads = 1,
					    .disk_dir = stock->dir, .store_bytes = store_bytes);

	require_ok(kvp_pager_open(&config, &stock->pager));
	for (uint32_t i = 0; i < STOCK_SPACES; i++) {
		struct kvp_namespace_desc desc =
			KVP_INIT(kvp_namespace_desc, .weights = { &i, sizeof(i) },
				 .tenant = { i < 2 ? "a" : "b", 1 });

		require_ok(kvp_namespace_open(stock->pager, &desc, &stock->spaces[i]));
		snprintf(stock->ids[i], sizeof(stock->ids[i]), "%s",
			 kvp_namespace_id(stock->spaces[i]));
	}
}

void stock_close(struct stock *stock)
{
	kvp_pager_close(stock->pager);
	stock->pager = NULL;
}

struct kvp_stats stock_stats(struct stock *stock)
{
	struct kvp_stats stats = KVP_INIT(kvp_stats);

	require_ok(kvp_pager_stats(stock->pager, &stats));
	return stats;
}

uint64_t stock_block_bytes(uint32_t number)
{
	if (number == STOCK_LARGE_BLOCK)
		return MIB + 5;
	return number % STOCK_BLOCKS < 40 ? 4096 * (1 + number % 5) + number % 2 * 777 :
					    MARK_BYTES + number % 200;
}

static char *make_block(uint32_t number)
{
	char *data = test_alloc(stock_block_bytes(number) + sizeof(uint64_t), 1);
	uint64_t state = kvp_mix64(number);

	for (uint64_t at = 0; at < stock_block_bytes(number); at += sizeof(uint64_t))
		memcpy(data + at, &(uint64_t){ kvp_random(&state) }, sizeof(uint64_t));
	return data;
}

static int run_item(struct stock *stock, enum kvp_block_op op, uint32_t number, void *data)
{
	struct kvp_segment segment = { data, stock_block_bytes(number) };
	struct kvp_block_item item = KVP_INIT(kvp_block_item, .key = { &number, sizeof(number) },
					      .segments = &segment, .nr_segments = data != NULL);
	struct kvp_block_batch batch =
		KVP_INIT(kvp_block_batch, .op = op, .space = stock->spaces[number % STOCK_SPACES],
			 .flags = data ? KVP_BLOCKS_DIRECT : 0, .items = &item, .nr_items = 1);

	require_ok(kvp_blocks_run(&batch));
	return item.status;
}

void stock_put(struct stock *stock, uint32_t number)
{
	char *data = make_block(number);

	require_ok(run_item(stock, KVP_BLOCK_PUT, number, data));
	free(data);
}

void stock_delete(struct stock *stock, uint32_t number)
{
	require_ok(run_item(stock, KVP_BLOCK_DELETE, number, NULL));
}

bool stock_has(struct stock *stock, uint32_t number)
{
	char *expected = make_block(number), *data = test_alloc(stock_block_bytes(number), 1);
	int status = run_item(stock, KVP_BLOCK_GET, number, data);

	require(status == -ENOENT ||
		(!status && !memcmp(data, expected, stock_block_bytes(number))));
	free(expected);
	free(data);
	return !status;
}

uint32_t stock_count(struct stock *stock, bool missing[STOCK_BLOCKS])
{
	uint32_t count = 0;

	stock_open(stock, 0);
	for (uint32_t i = 0; i < STOCK_BLOCKS; i++) {
		bool found = stock_has(stock, i);

		count += found;
		if (missing)
			missing[i] = !found;
	}
	stock_close(stock);
	return count;
}

void stock_run(struct stock *stock, int status, const char *command)
{
	char line[1024];

	require(snprintf(line, sizeof(line), "%s %s", command, stock->dir) < (int)sizeof(line));
	kvp_child_run(&stock->child, status, line);
}

json_t *stock_report(struct stock *stock, int status, const char *command)
{
	char line[256];

	snprintf(line, sizeof(line), "%s --json", command);
	stock_run(stock, status, line);
	return kvp_child_json(&stock->child);
}

uint64_t stock_figure(struct stock *stock, int status, const char *command, const char *key)
{
	json_t *report = stock_report(stock, status, command);
	uint64_t figure = (uint64_t)kvp_json_number(report, key);

	json_decref(report);
	return figure;
}

struct stock_bytes stock_read_file(const struct stock *stock)
{
	int fd = open(stock->path, O_RDONLY);
	struct stock_bytes file;
	struct stat info;

	require(fd >= 0 && !fstat(fd, &info));
	file = (struct stock_bytes){ test_alloc(info.st_size, 1), info.st_size };
	require(read(fd, file.data, file.len_bytes) == info.st_size);
	close(fd);
	return file;
}

void stock_write_file(const struct stock *stock, uint64_t offset, const void *data,
		      size_t len_bytes)
{
	int fd = open(stock->path, O_WRONLY | O_CREAT, 0600);

	require(fd >= 0 && pwrite(fd, data, len_bytes, (off_t)offset) == (ssize_t)len_bytes);
	close(fd);
}

void stock_flip(const struct stock *stock, uint64_t offset)
{
	struct stock_bytes file = stock_read_file(stock);

	require(offset < file.len_bytes);
	stock_write_file(stock, offset, &(char){ (char)~file.data[offset] }, 1);
	free(file.data);
}

void stock_require_unchanged(const struct stock *stock, struct stock_bytes before)
{
	struct stock_bytes after = stock_read_file(stock);

	require(after.len_bytes == before.len_bytes &&
		!memcmp(after.data, before.data, after.len_bytes));
	free(before.data);
	free(after.data);
}

uint64_t stock_find(const struct stock *stock, uint32_t number, uint64_t start_bytes)
{
	struct stock_bytes file = stock_read_file(stock);
	char *block = make_block(number);
	char *at = memmem(file.data, file.len_bytes, block + start_bytes, MARK_BYTES);
	uint64_t offset = at ? at - file.data : 0;

	free(block);
	free(file.data);
	return offset;
}
