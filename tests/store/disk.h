/* disk.h - a disk in memory, which loses power, fails and stalls on request. */
#ifndef KVP_TESTS_STORE_DISK_H
#define KVP_TESTS_STORE_DISK_H

#include <errno.h>

#include "blockstore/store/medium.h"

/* A fault that leaves unsynced writes waiting, as the death of a process does. */
#define DISK_KILLED (-EOWNERDEAD)

enum disk_op {
	DISK_READ = 1 << 0,
	DISK_WRITE = 1 << 1,
	DISK_SYNC = 1 << 2,
	DISK_RESIZE = 1 << 3,
	DISK_ANY = 15,
};

struct disk_write {
	uint64_t offset_bytes;
	uint64_t len_bytes; /* the new length, if there is no data */
	char *data;
};

struct disk_image {
	char *bytes;
	uint64_t len_bytes;
};

struct disk {
	struct kvp_medium medium;
	pthread_mutex_t lock; /* the rest, while a store is open */
	uint64_t max_bytes; /* it is full beyond */
	uint64_t random;
	struct disk_image seen; /* by reads */
	struct disk_image durable;
	struct disk_write *unsynced;
	size_t nr_unsynced;

	uint64_t nr_ops; /* so far, of the kinds in fault_ops */
	uint64_t nr_syncs;
	unsigned int fault_ops;
	uint64_t fault_from, fault_to; /* which of those fail */
	int fault_err;
	uint64_t nr_faults; /* since disk_fail() */

	uint64_t cut_in; /* operations until the power goes. 0: it stays */
	unsigned int cut_ops; /* the kinds that count for that */
	bool is_cut; /* the store runs on, but nothing more becomes durable */
	bool misdirects; /* one unsynced write may land elsewhere */
	uint64_t stray_bytes, stray_len_bytes; /* where one did */

	unsigned int stalled_ops;
	struct kvp_list stalled;
	uint64_t stalled_bytes;
};

struct disk *disk_create(uint64_t max_bytes, uint64_t seed);
void disk_destroy(struct disk *disk);

/* Operations @from to before @to, counted from now among @ops, fail with @err. */
void disk_fail(struct disk *disk, unsigned int ops, uint64_t from, uint64_t to, int err);

/* The power goes just before the @nth of @ops from now. */
void disk_cut_at(struct disk *disk, unsigned int ops, uint64_t nth);
void disk_cut(struct disk *disk);
bool disk_is_cut(struct disk *disk);
uint64_t disk_faults(struct disk *disk);
/* With the store closed. Reads see what survived. */
void disk_restart(struct disk *disk);

/* Reads or writes wait from now on. 0 performs those that have, and returns their bytes. */
uint64_t disk_stall(struct disk *disk, unsigned int ops);
uint64_t disk_stalled_bytes(struct disk *disk);

/* Overwrites durable bytes, with noise if @data is NULL. */
void disk_damage(struct disk *disk, uint64_t offset_bytes, const void *data, uint64_t len_bytes);

#endif
