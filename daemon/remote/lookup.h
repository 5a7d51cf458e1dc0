/* lookup.h - ask the servers, in one round trip, what they have of some blocks. */
#ifndef KVP_DAEMON_REMOTE_LOOKUP_H
#define KVP_DAEMON_REMOTE_LOOKUP_H

#include "daemon/remote/courier.h"
#include "daemon/remote/spaces.h"

enum kvp_presence {
	KVP_UNREACHABLE, /* its node failed, or its stripe is owed */
	KVP_UNMARKED, /* its stripe has no marker */
	KVP_MISMARKED, /* or one that is damaged or of an earlier epoch */
	KVP_ABSENT, /* or damaged, or with another token */
	KVP_PRESENT,
};

struct kvp_finding {
	struct kvp_key block;
	uint32_t index; /* the caller's */
	enum kvp_presence presence;
	struct kvp_header header; /* of an absent block, the token alone */
};

struct kvp_lookup {
	struct kvp_finding findings[KVP_ROUND_BLOCKS];
	uint32_t count;
	uint64_t epoch; /* that the findings hold for */
};

static inline void kvp_lookup_add(struct kvp_lookup *lookup, const struct kvp_shared_space *space,
				  const struct kvp_bytes *name, uint32_t index)
{
	lookup->findings[lookup->count++] =
		(struct kvp_finding){ .block = kvp_scope_block(&space->scope, name),
				      .index = index };
}

/* Adopts a later epoch if it comes upon one. Returns whether it waited for a server. */
bool kvp_lookup_run(struct kvp_lookup *lookup, struct kvp_courier *courier,
		    struct kvp_shared_space *space);

#endif
