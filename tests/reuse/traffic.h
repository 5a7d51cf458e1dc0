/* traffic.h - seeded traces of the kinds that a prefix cache meets. */
#ifndef KVP_TESTS_REUSE_TRAFFIC_H
#define KVP_TESTS_REUSE_TRAFFIC_H

#include "tools/trace/trace.h"

enum traffic_kind {
	TRAFFIC_CHAT, /* people who think for long, and mostly leave, under shared system prompts */
	TRAFFIC_AGENTS, /* loops that come back at once with a tool's output, and then end */
	TRAFFIC_DOCUMENTS, /* questions on documents of Zipf popularity */
	TRAFFIC_RECENCY, /* only the time since its last use says whether a prompt returns */
	TRAFFIC_UNIFORM, /* nothing does */
	TRAFFIC_SCANS, /* recency, between bursts of prompts that never return */
	TRAFFIC_LOOP, /* the same prompts in the same order */
	TRAFFIC_BRANCHES, /* a search that grows trees of prompts */
	TRAFFIC_ZIPF_KEYS, /* single keys */
	TRAFFIC_RECENT_KEYS,
	TRAFFIC_TWICE, /* each prompt returns once, so that having been reused is a bad sign */
	NR_TRAFFIC_KINDS,
};

extern const char *const traffic_names[NR_TRAFFIC_KINDS];

/* Each of the @kinds in turn, for @nr_requests each. */
void traffic_make(struct kvp_trace *trace, const enum traffic_kind *kinds, int nr_kinds,
		  uint32_t nr_requests, uint64_t seed);
/* Single keys of Zipf popularity, out of far more than TRAFFIC_ZIPF_KEYS has. */
void traffic_make_keys(struct kvp_trace *trace, uint32_t nr_keys, uint32_t nr_requests,
		       uint64_t seed);
void traffic_free(struct kvp_trace *trace);

#endif
