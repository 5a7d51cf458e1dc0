/*
 * kernel.h - the steps of attention that differ between instruction sets.
 *
 * A row is one head of one query. Its running softmax is an array of floats:
 *
 *	[value_pitch]	sum of 2^(logit - max) * value
 *	[value_pitch]	optional: the same, for values that have yet to be rotated back
 *	[8]		sum of 2^(logit - max), in any split over the eight
 *	[1]		max: no less than any logit so far
 *
 * Logits are in base 2. A row's arithmetic must not depend on the rows that
 * share its block, or results would vary with how a call is cut up.
 */
#ifndef KVP_KERNELS_KERNEL_H
#define KVP_KERNELS_KERNEL_H

#include "kernels/codec.h"
#include "kernels/patch.h"
#include "kernels/rope.h"
#include "kernels/sketch.h"

#define KVP_BLOCK_ROWS 6
/* On a quantized page. Unpacking takes registers: int4 runs a fifth slower with six. */
#define KVP_CODED_BLOCK_ROWS 4
/*
 * Floats from one row of queries or weights to the next. A constant saves the
 * inner loop a register for each row; the extra line spreads rows over the cache.
 */
#define KVP_BLOCK_PITCH (KVP_LAYOUT_MAX_DIM + 16)
_Static_assert(KVP_LAYOUT_MAX_TOKENS <= KVP_BLOCK_PITCH, "a row holds a page's weights");

/* One core gets a fifth more out of memory with two streams than with one. Four add little. */
#define KVP_PREFETCH_STREAMS 2

/* Offsets after a row's state_values. A whole cache line keeps rows aligned. */
#define KVP_STATE_SUMS 0
#define KVP_STATE_MAX 8
#define KVP_STATE_EXTRA 16

/*
 * A row's query with a block of scales folded in. With sum the dot product of its
 * elements and a key's codes, the logit is base + step * unit * (sum - mid * total).
 */
struct kvp_coded_query {
	_Alignas(32) int16_t elements[KVP_LAYOUT_MAX_DIM];
	float unit;
	float total; /* of the elements */
	float base;
};

/* A part of a later page, 1/KVP_PREFETCH_STREAMS of it, to fetch meanwhile. */
struct kvp_ahead {
	const char *start;
	size_t len_bytes;
};

/* Up to KVP_BLOCK_ROWS rows that see the same slots of one page. */
struct kvp_block {
	struct kvp_codec page;
	/* Optional [page_tokens]: negative for the slots to skip, which may hold anything. */
	const int32_t *holes;
	const struct kvp_ahead *ahead; /* optional [KVP_PREFETCH_STREAMS] */
	uint32_t first_slot;
	uint32_t end_slot; /* above first_slot; other slots may hold anything */
	uint32_t nr_rows;
	float softcap; /* in base 2; 0: none */
	const float *queries; /* [nr_rows][KVP_BLOCK_PITCH], scaled, with 16 zeros after each */
	const struct kvp_coded_query *coded_queries; /* [nr_rows], if the keys are quantized */
	float *state; /* [nr_rows][state_values + KVP_STATE_EXTRA], 32-byte aligned */
	/* Output [nr_rows][KVP_BLOCK_PITCH]: 2^(logit - max) for the visible slots. */
	float *weights;
	/* Optional output [nr_rows][kept_pitch]: the same again, and at most zeros elsewhere. */
	float *kept;
	size_t kept_pitch;
	bool scored; /* the weights hold the logits already */
};

struct kvp_kernel {
	const char *name;
	const struct kvp_coding_ops *coding;
	/* Optional. Without it, the kernel does not read coded queries. */
	void (*prepare)(const struct kvp_codec *page, const float *query,
			struct kvp_coded_query *out);
	/* The tile of keys from @first_slot on, as f32, each turned by its slot's shift. */
	void (*turn)(const struct kvp_codec *page, uint32_t first_slot, const struct kvp_rope *rope,
		     const uint32_t *shifts, float *tile);
	/* Only puts the logits, not yet capped, in the block's weights. */
	void (*score)(const struct kvp_block *block);
	/* Folds the block's slots into its rows' running softmax. */
	void (*update)(const struct kvp_block *block);
	void (*estimate)(const struct kvp_estimate *estimate);
	void (*multiply)(const struct kvp_patch *patch);
	/* Every head of one of the turning's tokens. */
	void (*turn_token)(const struct kvp_turning *turning, uint32_t token);
};

extern const struct kvp_kernel kvp_kernel_scalar;
extern const struct kvp_kernel kvp_kernel_avx2;

/* @name NULL or "auto" gives the fastest that this CPU runs. */
int kvp_kernel_find(const char *name, const struct kvp_kernel **out);

#endif
