/* fio.h - run fio on a file, set up to be as fast as it can. */
#ifndef KVP_TOOLS_BENCH_FIO_H
#define KVP_TOOLS_BENCH_FIO_H

#include <stdbool.h>
#include <stdint.h>

/* Direct I/O through io_uring. */
struct kvp_fio_job {
	int fd; /* the file needs no name */
	bool write;
	bool shuffled; /* the blocks come in random order, each once */
	bool sync; /* the writes end with one */
	uint64_t offset_bytes, span_bytes; /* the part of the file to use */
	uint64_t total_bytes;
	uint32_t block_bytes;
	uint32_t depth;
};

/* Why it cannot be run here, or NULL. */
const char *kvp_fio_obstacle(void);

/* The figures are fio's own, which leave out its start. */
int kvp_fio_run(const struct kvp_fio_job *job, uint64_t *bytes, uint64_t *elapsed_ns);

/* Runs @job for a while, untimed, and sees whether the kernel gave its buffers huge pages. */
int kvp_fio_gets_huge_pages(const struct kvp_fio_job *job, bool *out);

#endif
