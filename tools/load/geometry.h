/* geometry.h - the shape of a model's KV cache. */
#ifndef KVP_TOOLS_LOAD_GEOMETRY_H
#define KVP_TOOLS_LOAD_GEOMETRY_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "pager/kvpager.h"

/* Special tokens come first. Small, because the classes are charged to the budget. */
#define KVP_VOCABULARY 2048
#define KVP_SPECIAL_TOKENS 16
#define KVP_DEFAULT_PAGE_TOKENS 32

struct kvp_geometry {
	const char *name;
	enum kvp_dtype dtype;
	uint32_t nr_layers;
	uint32_t nr_q_heads;
	uint32_t nr_kv_heads;
	uint32_t key_dim;
	uint32_t value_dim; /* 0 in a preset: key_dim */
	uint32_t window; /* 0: none */
	uint32_t full_every; /* every n-th layer has no window. 0: all have it */
	uint32_t page_tokens; /* 0: the pager's default */
	bool on_device; /* where queries have @dtype too; on the CPU they are floats */
	double softcap;
};

/* The first is the default. Ends with a nameless entry. */
extern const struct kvp_geometry kvp_geometry_presets[];

/* "f32", "f16", "bf16", NULL: indexed by the type less KVP_F32. */
extern const char *const kvp_geometry_dtypes[];

/* The preset of that name, in any case, or NULL. */
const struct kvp_geometry *kvp_geometry_find(const char *name);

/* The first position that a query at @position sees in @layer. */
uint32_t kvp_geometry_first_visible(const struct kvp_geometry *geometry, uint32_t layer,
				    uint32_t position);

/* RoPE turns all of a key, in halves. Pair 0 is the slowest, as real keys' outliers are. */
float kvp_geometry_rope_frequency(uint32_t key_dim, uint32_t pair);

/* With RoPE and the classes of the token ids. */
int kvp_geometry_create_model(const struct kvp_geometry *geometry, struct kvp_pager *pager,
			      struct kvp_model **out);

struct kvp_geometry_text {
	char text[224];
};

/* "30 layers, 9/3 heads of 64, f16". */
struct kvp_geometry_text kvp_geometry_describe(const struct kvp_geometry *geometry);

static inline size_t kvp_geometry_element_bytes(const struct kvp_geometry *geometry)
{
	return geometry->dtype == KVP_F32 ? 4 : 2;
}

/* Keys and values of one token in one layer. */
static inline size_t kvp_geometry_token_bytes(const struct kvp_geometry *geometry)
{
	return kvp_geometry_element_bytes(geometry) * geometry->nr_kv_heads *
	       (geometry->key_dim + geometry->value_dim);
}

static inline uint32_t kvp_geometry_page_tokens(const struct kvp_geometry *geometry)
{
	return geometry->page_tokens ? geometry->page_tokens : KVP_DEFAULT_PAGE_TOKENS;
}

/* Query heads per KV head. */
static inline uint32_t kvp_geometry_group(const struct kvp_geometry *geometry)
{
	return geometry->nr_q_heads / geometry->nr_kv_heads;
}

#endif
