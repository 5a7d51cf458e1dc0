/* relief.h - one attempt to free RAM by compressing sequences. These need the lock. */
#ifndef KVP_PAGER_POLICY_RELIEF_H
#define KVP_PAGER_POLICY_RELIEF_H

#include "pager/budget.h"
#include "pager/policy/policy.h"

/* Relief starts when less than the first share of the capacity is free, and frees the second. */
#define KVP_START_SHARE INT64_C(16)
#define KVP_STOP_SHARE 8

struct kvp_relief {
	struct kvp_pager *pager;
	struct kvp_seq *own;
	struct kvp_demand demand;
	bool spills; /* the disk has room, so nothing need be evicted or unshared */
	uint64_t disk_bytes; /* counted as capacity, once it is nearly full */
	bool urgent; /* the demand does not fit at all, so those at hand must free all of it */
	/* A small sequence is not squeezed for the margin of a large pager. */
	uint64_t margin_base_bytes;
	double fair_level; /* if all took part */
	struct kvp_list passes;
};

/* A fork has no length until all its tables are shared, so relief passes it by till then. */
static inline bool kvp_seq_is_auto(const struct kvp_seq *seq)
{
	return seq->policy && seq->policy->spec.preset->is_auto && seq->nr_tokens;
}

/* By how much the demand would leave less than 1/@share of the capacity free. 0: none of it. */
uint64_t kvp_relief_shortfall(const struct kvp_relief *relief, int64_t share);

/* Whether it is an "auto" sequence that could be compressed now. */
bool kvp_relief_reaches(const struct kvp_relief *relief, const struct kvp_seq *seq);

/* Whether compressing every "auto" sequence to its floor would let the demand in. */
bool kvp_relief_is_possible(const struct kvp_relief *relief);

/* These return whether they compressed anything, and may then have slept. */
bool kvp_relieve_by_prompts(struct kvp_relief *relief);
bool kvp_relieve_by_level(struct kvp_relief *relief);

#endif
