/* io_engine.h - what the I/O engines share. */
#ifndef KVP_BLOCKSTORE_IO_ENGINE_H
#define KVP_BLOCKSTORE_IO_ENGINE_H

#include <stdatomic.h>

#include "blockstore/io.h"

#define KVP_IO_MAX_THREADS 8

/* Sets of directions. */
#define KVP_IO_DIRECTION(write) (1u << (write))
#define KVP_IO_BOTH_DIRECTIONS 3u

struct kvp_io_ops {
	/* Optional. Tells the engine of new requests, if it does not wait on io->submitted. */
	void (*wake)(struct kvp_io *io);
	/* Frees the engine, whose threads have ended. */
	void (*destroy)(struct kvp_io *io);
};

struct kvp_io {
	const struct kvp_io_ops *ops;
	atomic_bool uses_ring;
	/* Where kvp_io_next() last found nothing. An engine that will look again may clear it. */
	atomic_uint awaited_directions;
	unsigned int nr_threads;
	pthread_t threads[KVP_IO_MAX_THREADS];

	pthread_mutex_t lock; /* the rest; innermost, and never held across a callback */
	pthread_cond_t submitted;
	struct kvp_list waiting[2]; /* reads and writes */
	atomic_uint_fast64_t waiting_bytes[2]; /* may be read without the lock */
	bool closing;
};

void kvp_io_init(struct kvp_io *io, const struct kvp_io_ops *ops);
int kvp_io_add_thread(struct kvp_io *io, void *(*run)(void *io));

/*
 * The next request in one of @directions. NULL if there is none and either
 * @wait is false or the engine is closing; *@closing tells which.
 */
struct kvp_io_req *kvp_io_next(struct kvp_io *io, unsigned int directions, bool wait,
			       bool *closing);

uint64_t kvp_io_bytes_left(const struct kvp_io_req *req);

/* Applies one system call's @result. Completes @req, or returns false to have it go on. */
bool kvp_io_advance(struct kvp_io_req *req, int64_t result);

/* Performs what is left of @req with blocking calls, and completes it. */
void kvp_io_perform(struct kvp_io_req *req);

/* A thread that performs requests until the engine closes. */
void *kvp_io_serve(void *io);

#endif
