/* memory.h - read memory as fast as this machine can: the ceiling for decode attention. */
#ifndef KVP_TOOLS_BENCH_MEMORY_H
#define KVP_TOOLS_BENCH_MEMORY_H

#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>

#include "kernels/workers.h"
#include "tools/bench/bench.h"

struct kvp_memory_reader {
	struct kvp_workers *workers;
	char *buffer;
	uint64_t nr_pieces;
	/* For the next burst. */
	uint32_t nr_threads;
	bool one_stream; /* each thread reads straight through, which is slower */
	atomic_uint_fast64_t next_piece;
	uint64_t end_piece;
	atomic_uint_fast64_t sink; /* keeps the reads from being optimized away */
};

/* Touched memory in huge pages, as frames are. NULL, with the error set, if there is none. */
void *kvp_huge_alloc(uint64_t len_bytes);

/* Close it even after an error. */
int kvp_memory_open(struct kvp_memory_reader *reader, uint64_t len_bytes, uint32_t max_threads);
void kvp_memory_close(struct kvp_memory_reader *reader);

/* A contender's burst(): reads the next KVP_BURST_BYTES, going round the buffer. */
int kvp_memory_burst(void *reader, uint64_t *bytes, uint64_t *elapsed_ns);

#endif
