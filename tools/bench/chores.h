/*
 * chores.h - the public operations, each as a piece of work that can be set at any size.
 *
 * Heads are tiny, so that the pager's own bookkeeping is most of the cost.
 */
#ifndef KVP_TOOLS_BENCH_CHORES_H
#define KVP_TOOLS_BENCH_CHORES_H

#include <stdbool.h>
#include <stdint.h>

#include "pager/kvpager.h"

#define KVP_CHORE_PAGE_TOKENS 16

struct kvp_chore_site {
	const struct kvp_chore *chore;
	uint32_t size;
	struct kvp_pager *pager;
	struct kvp_model *model;
	struct kvp_namespace *space;
	struct kvp_seq **seqs;
	uint32_t nr_seqs;
	int32_t *token_ids; /* each one's own position */
	uint64_t work_bytes; /* of keys and values that the work has been about */
};

struct kvp_chore {
	const char *name; /* begins with what its size counts */
	int (*prepare)(struct kvp_chore_site *site); /* optional */
	int (*work)(struct kvp_chore_site *site); /* once for a site */
	const char *policy;
	uint32_t size; /* the least at which it does what its name says */
	uint32_t ram_bytes_each; /* for each unit of the size. 0: ample */
	uint32_t window;
	uint32_t seq_flags;
	bool has_disk;
};

extern const struct kvp_chore kvp_chores[];
extern const uint32_t kvp_nr_chores;

/*
 * Does all but the work. @config need only have a disk folder, and whichever engine and kernel
 * are wanted. Close the site even if this fails.
 */
int kvp_chore_open(struct kvp_chore_site *site, const struct kvp_chore *chore, uint32_t size,
		   struct kvp_config config);
void kvp_chore_close(struct kvp_chore_site *site);

/* Adds one to site->seqs, which has room for one more than the size. */
int kvp_chore_add_seq(struct kvp_chore_site *site, uint32_t nr_tokens);

#endif
