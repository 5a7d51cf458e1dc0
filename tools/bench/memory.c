/* memory.c - read memory as fast as this machine can. */
#include "tools/bench/memory.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "base/error.h"
#include "base/util.h"

#define PIECE_BYTES (2 * MIB)
#define LINE_BYTES 64
/*
 * One core reads half as fast again from four places at once as from one.
 * An odd distance keeps them out of each other's cache sets.
 */
#define NR_STREAMS 4
#define STREAM_BYTES (PIECE_BYTES / NR_STREAMS - 9 * LINE_BYTES)

void *kvp_huge_alloc(uint64_t len_bytes)
{
	void *buffer = aligned_alloc(PIECE_BYTES, kvp_round_up(len_bytes, PIECE_BYTES));

	if (!buffer) {
		kvp_error_set("out of memory for a buffer of %s", kvp_size_format(len_bytes).text);
		return NULL;
	}
	madvise(buffer, len_bytes, MADV_HUGEPAGE);
	return memset(buffer, 1, len_bytes);
}

int kvp_memory_open(struct kvp_memory_reader *reader, uint64_t len_bytes, uint32_t max_threads)
{
	*reader = (struct kvp_memory_reader){ .nr_pieces = kvp_div_up(len_bytes, PIECE_BYTES) };
	reader->buffer = kvp_huge_alloc(reader->nr_pieces * PIECE_BYTES);
	return reader->buffer ? kvp_workers_create(max_threads, &reader->workers) : -ENOMEM;
}

void kvp_memory_close(struct kvp_memory_reader *reader)
{
	if (reader->workers)
		kvp_workers_destroy(reader->workers);
	free(reader->buffer);
}

/* One word of each cache line: the whole line is fetched, and no arithmetic is in the way. */
static inline uint64_t read_piece(const char *piece, size_t nr_streams)
{
	const size_t stream_bytes = STREAM_BYTES * NR_STREAMS / nr_streams;
	uint64_t sum = 0, word;

	for (size_t at = 0; at < stream_bytes; at += LINE_BYTES) {
#pragma GCC unroll 8
		for (size_t stream = 0; stream < nr_streams; stream++) {
			memcpy(&word, piece + stream * stream_bytes + at, sizeof(word));
			sum += word;
		}
	}
	return sum;
}

static void read_pieces(void *arg)
{
	struct kvp_memory_reader *reader = arg;
	uint64_t piece;

	while ((piece = reader->next_piece++) < reader->end_piece) {
		const char *start = reader->buffer + piece % reader->nr_pieces * PIECE_BYTES;

		reader->sink +=
			reader->one_stream ? read_piece(start, 1) : read_piece(start, NR_STREAMS);
	}
}

int kvp_memory_burst(void *context, uint64_t *bytes, uint64_t *elapsed_ns)
{
	struct kvp_memory_reader *reader = context;
	struct kvp_executor executor = { kvp_workers_run, reader->workers, reader->nr_threads };
	uint64_t start_ns = kvp_now_ns();

	reader->next_piece = reader->end_piece;
	reader->end_piece += KVP_BURST_BYTES / PIECE_BYTES;
	kvp_execute(&executor, read_pieces, reader, reader->nr_threads);
	*elapsed_ns = kvp_now_ns() - start_ns;
	*bytes = KVP_BURST_BYTES / PIECE_BYTES * NR_STREAMS * STREAM_BYTES;
	return 0;
}
