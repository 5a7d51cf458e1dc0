/* record.h - what a daemon must remember of a namespace's invalidations, in a file. */
#ifndef KVP_DAEMON_REMOTE_RECORD_H
#define KVP_DAEMON_REMOTE_RECORD_H

#include "daemon/remote/format.h"

struct kvp_epoch {
	/* Of the latest invalidation known. The pager has no block from before that. */
	uint64_t number;
	/* A bit for each stripe whose marker an invalidation has yet to replace. */
	uint8_t owed[KVP_NR_STRIPES / 8];
};

static inline bool kvp_epoch_owes(const struct kvp_epoch *epoch, uint32_t stripe)
{
	return epoch->owed[stripe / 8] >> stripe % 8 & 1;
}

static inline uint32_t kvp_epoch_nr_owed(const struct kvp_epoch *epoch)
{
	uint32_t count = 0;

	for (size_t i = 0; i < sizeof(epoch->owed); i++)
		count += __builtin_popcount(epoch->owed[i]);
	return count;
}

/* A namespace without a record gives zeros. */
int kvp_epoch_load(const char *dir, const struct kvp_key *scope, struct kvp_epoch *out);

/* Replaces it atomically and durably, and makes @dir if need be. */
int kvp_epoch_save(const char *dir, const struct kvp_key *scope, const struct kvp_epoch *epoch);

#endif
