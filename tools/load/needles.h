/* needles.h - the needles of a haystack: who asks for each, when, and how well its key answers. */
#ifndef KVP_TOOLS_LOAD_NEEDLES_H
#define KVP_TOOLS_LOAD_NEEDLES_H

#include "tools/load/oracle.h"

/* Which of a real needle's margins is kept, whatever the context. */
enum kvp_margin {
	KVP_MARGIN_WEIGHT, /* its share of the softmax */
	KVP_MARGIN_ANGLE, /* its cosine with the query */
};

struct kvp_needles {
	struct kvp_haystack haystack;
	enum kvp_margin margin;
	uint32_t gap; /* ordinary decode steps before each one that asks */

	uint32_t *order; /* [nr_needles]: the needle that each turn asks for */
	uint32_t *turns; /* its inverse */
	struct kvp_inquiry *inquiries; /* for one KV head's needles */
};

/* Starts with the haystack's inputs, @margin and @gap set. Destroy it even after -ENOMEM. */
int kvp_needles_init(struct kvp_needles *needles);
void kvp_needles_destroy(struct kvp_needles *needles);

/* Turns the keys of one KV head's needles towards their questions. May take a pass over it. */
void kvp_needles_plant(struct kvp_needles *needles, uint32_t layer, uint32_t kv_head);

/* The query that asks for @needle in @layer. */
struct kvp_place kvp_needles_asker(const struct kvp_needles *needles, uint32_t needle,
				   uint32_t layer);

/* What the step at @position asks for, or KVP_NO_NEEDLE. */
uint32_t kvp_needles_asked_at(const struct kvp_needles *needles, uint32_t position);

/* The query at @place, whichever kind it is. */
void kvp_needles_query(const struct kvp_needles *needles, struct kvp_place place,
		       struct kvp_row *out);

/* The decode steps that it takes to ask for all. */
static inline uint32_t kvp_needles_steps(const struct kvp_needles *needles)
{
	return needles->haystack.nr_needles * (needles->gap + 1);
}

#endif
