/* fio_peer.h - fio as a contender, on a file of its own that has been written before. */
#ifndef KVP_TOOLS_BENCH_FIO_PEER_H
#define KVP_TOOLS_BENCH_FIO_PEER_H

#include "tools/bench/bench.h"
#include "tools/bench/fio.h"

struct kvp_fio_peer {
	struct kvp_fio_job job; /* of a burst. Bursts in order go round the file */
	uint64_t file_bytes; /* 0 while it is not open */
};

/* A burst for a working set: long enough for fio, which gives its time in whole milliseconds. */
uint64_t kvp_fio_burst_bytes(uint64_t working_set_bytes);

/* The depths that are worth a trial for blocks of this size. Returns how many. */
#define KVP_FIO_MAX_DEPTHS 4
uint32_t kvp_fio_depths(uint32_t block_bytes, uint64_t burst_bytes,
			uint32_t depths[KVP_FIO_MAX_DEPTHS]);

/* Close it even after an error. The caller then sets the job's direction, order and sync. */
int kvp_fio_peer_open(struct kvp_fio_peer *peer, const char *dir, uint64_t file_bytes,
		      uint64_t burst_bytes);
void kvp_fio_peer_close(struct kvp_fio_peer *peer);

int kvp_fio_peer_burst(void *peer, uint64_t *bytes, uint64_t *elapsed_ns);

/* Finds its best pair of a depth and one of these block sizes, by trial. */
int kvp_fio_peer_tune(struct kvp_fio_peer *peer, const struct kvp_bench *bench,
		      const uint32_t *block_sizes, uint32_t nr_sizes);

/* Names @row's baseline. Beating a peer without huge pages meets no target, so that is cleared. */
int kvp_fio_peer_vet(const struct kvp_fio_peer *peer, struct kvp_bench_row *row);

#endif
