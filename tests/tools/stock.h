/* stock.h - a real store, stocked through the block interface, for the commands to work on. */
#ifndef KVP_TESTS_TOOLS_STOCK_H
#define KVP_TESTS_TOOLS_STOCK_H

#include <limits.h>

#include "blockstore/store/format.h"
#include "pager/kvpager.h"
#include "tests/support/test.h"
#include "tests/tools/child.h"

#define STOCK_BYTES (16 * MIB)
#define STOCK_REGION_BYTES (128 * KIB)
#define STOCK_SPACES 3
#define STOCK_BLOCKS 300
/* Block n is in namespace n % STOCK_SPACES. These kinds are among the first STOCK_BLOCKS. */
#define STOCK_LARGE_BLOCK 7 /* spans regions */
#define STOCK_PAGED_BLOCK 150 /* is tiny, and has its record in a directory page */

struct stock {
	char dir[PATH_MAX / 8], path[PATH_MAX / 4];
	char ids[STOCK_SPACES][2 * sizeof(struct kvp_space_id) + 1];
	struct kvp_pager *pager; /* while it is open */
	struct kvp_namespace *spaces[STOCK_SPACES];
	struct kvp_child child; /* of the last command */
};

struct stock_bytes {
	char *data;
	size_t len_bytes;
};

/* An empty folder whose name ends in @suffix. */
struct stock *stock_create(const char *suffix);
/* A closed store of STOCK_BLOCKS blocks. */
struct stock *stock_filled(void);
void stock_destroy(struct stock *stock);

/* @store_bytes 0: it keeps its size. */
void stock_open(struct stock *stock, uint64_t store_bytes);
void stock_close(struct stock *stock);
struct kvp_stats stock_stats(struct stock *stock);

uint64_t stock_block_bytes(uint32_t number);
void stock_put(struct stock *stock, uint32_t number);
void stock_delete(struct stock *stock, uint32_t number);
/* Fails the test if it reads anything but the block. */
bool stock_has(struct stock *stock, uint32_t number);
/* Opens the store, reads the first STOCK_BLOCKS, and closes it. @missing is optional. */
uint32_t stock_count(struct stock *stock, bool missing[STOCK_BLOCKS]);

/* Runs `kvpager COMMAND FOLDER`. The second adds --json, and the caller releases the report. */
void stock_run(struct stock *stock, int status, const char *command);
json_t *stock_report(struct stock *stock, int status, const char *command);
/* One number of such a report. */
uint64_t stock_figure(struct stock *stock, int status, const char *command, const char *key);

struct stock_bytes stock_read_file(const struct stock *stock);
void stock_write_file(const struct stock *stock, uint64_t offset, const void *data,
		      size_t len_bytes);
void stock_flip(const struct stock *stock, uint64_t offset);
/* Checks that the file is as it was, and frees @before. */
void stock_require_unchanged(const struct stock *stock, struct stock_bytes before);
/* Where the page of a block that begins at @start_bytes is in the file. 0: nowhere. */
uint64_t stock_find(const struct stock *stock, uint32_t number, uint64_t start_bytes);

#endif
