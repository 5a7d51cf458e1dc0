/* haystack.h - keys and values with a real model's norms, as functions of their coordinates. */
#ifndef KVP_TOOLS_LOAD_HAYSTACK_H
#define KVP_TOOLS_LOAD_HAYSTACK_H

#include "tools/load/geometry.h"
#include "tools/load/rows.h"

#define KVP_HAYSTACK_SINKS 4
/* The prompt's last so many tokens count as recent, and so do all that are decoded. */
#define KVP_HAYSTACK_RECENT 32
#define KVP_HAYSTACK_MIN_DIM 32
#define KVP_HAYSTACK_MIN_CONTEXT 256
#define KVP_TOKENS_PER_NEEDLE 16
/* No element of a value is as large, even when it is quantized. */
#define KVP_HAYSTACK_VALUE_BOUND 4.0
#define KVP_NO_NEEDLE UINT32_MAX

/* Ordinary keys vary little in these. The first two mark tokens. */
enum kvp_quiet_channel {
	KVP_CHANNEL_SINK,
	KVP_CHANNEL_RECENT,
	KVP_CHANNEL_IDLE,
	KVP_NR_QUIET_CHANNELS,
};

/* What the keys of one KV head have in common. */
struct kvp_key_traits {
	struct kvp_row mean;
	struct kvp_row shape; /* each channel's share of the spread; its norm is 1 */
	struct kvp_row favourite; /* a direction in which all ordinary queries lean */
	float spread; /* the median norm of a key less the mean */
	float jitter; /* the standard deviation of that norm's log */
	float marks[KVP_CHANNEL_IDLE]; /* what a marked key adds in its channel */
};

/* One token of one KV head, or one query of one query head. */
struct kvp_place {
	uint32_t layer, head, position;
};

struct kvp_haystack {
	const struct kvp_geometry *geometry;
	uint64_t seed;
	uint32_t context; /* the prompt's length */
	uint32_t nr_needles;
	float norm_scale; /* of keys and queries, for this head size */
	float *normals; /* a pool of standard normal numbers */
	struct kvp_key_traits *traits; /* [nr_layers][nr_kv_heads] */
	struct kvp_row *needle_keys; /* [nr_needles][nr_layers]; ordinary until they are planted */
};

/* The 10th, 50th and 90th percentiles of a measured quantity. */
struct kvp_range {
	double low, median, high;
};

/* The value that is @z standard deviations out, but no more than two. */
double kvp_range_at(struct kvp_range range, double z);

enum kvp_draw {
	KVP_DRAW_TRAITS,
	KVP_DRAW_KEY,
	KVP_DRAW_VALUE,
	KVP_DRAW_QUERY,
	KVP_DRAW_QUESTION,
	KVP_DRAW_NEEDLE,
	KVP_DRAW_ORDER,
};

/* Starts with its first four fields set and the rest zero. Destroy it even after -ENOMEM. */
int kvp_haystack_init(struct kvp_haystack *haystack);
void kvp_haystack_destroy(struct kvp_haystack *haystack);

/* A generator's state for one purpose at one place. */
uint64_t kvp_haystack_rng(const struct kvp_haystack *haystack, enum kvp_draw draw,
			  struct kvp_place place);
double kvp_haystack_normal(const struct kvp_haystack *haystack, uint64_t *rng);

/* A unit vector that is spread over the channels as keys are, and 0 in the quiet ones. */
void kvp_haystack_direction(const struct kvp_haystack *haystack,
			    const struct kvp_key_traits *traits, uint64_t *rng,
			    struct kvp_row *out);

void kvp_haystack_key(const struct kvp_haystack *haystack, struct kvp_place place,
		      struct kvp_row *out);
void kvp_haystack_value(const struct kvp_haystack *haystack, struct kvp_place place,
			struct kvp_row *out);

/* A needle has one position, and in each layer it is in one KV head. */
struct kvp_place kvp_needle_place(const struct kvp_haystack *haystack, uint32_t needle,
				  uint32_t layer);

static inline struct kvp_row *kvp_needle_key(const struct kvp_haystack *haystack, uint32_t needle,
					     uint32_t layer)
{
	return &haystack->needle_keys[(size_t)needle * haystack->geometry->nr_layers + layer];
}

static inline struct kvp_key_traits *kvp_haystack_traits(const struct kvp_haystack *haystack,
							 uint32_t layer, uint32_t kv_head)
{
	return &haystack->traits[(size_t)layer * haystack->geometry->nr_kv_heads + kv_head];
}

#endif
