/* model.h - a model's geometry: which streams each layer reads. Constant, so it needs no lock. */
#ifndef KVP_PAGER_MODEL_H
#define KVP_PAGER_MODEL_H

#include "pager/pager.h"

/* One KV head of the layer that appends to it. */
struct kvp_stream {
	struct kvp_class *class;
	uint32_t layer;
	uint32_t head;
	uint32_t window; /* the widest of its readers'; 0 if one of them sees everything */
};

struct kvp_layer {
	struct kvp_layout layout;
	uint32_t nr_q_heads;
	uint32_t nr_kv_heads;
	uint32_t window;
	uint32_t first_stream; /* its KV heads' streams are consecutive */
	struct kvp_rope *rope; /* NULL if it was not described; layers may share one */
	/* With a latent, it has one stream, whose two sides are the latent's two parts. */
	uint32_t latent_dim;
	uint32_t nr_made_heads; /* of the keys and values that attention sees, as is the next */
	struct kvp_layout made_layout;
	bool owns_rope;
	bool appends; /* false if they are another layer's */
};

#define KVP_WEIGHTS_ID_BYTES 128

struct kvp_model {
	struct kvp_pager *pager;
	struct kvp_list link; /* under the pager's lock, as are the next five */
	uint32_t refs; /* the caller's handle, and each sequence and cached block */
	uint32_t nr_lossy; /* of the sequences */
	struct kvp_projections *projections; /* a list */
	bool is_freed; /* the caller has given its handle back */
	bool is_loading; /* a thread is adding to that, and may have dropped the lock */

	enum kvp_format format;
	uint32_t page_tokens;
	uint32_t nr_layers;
	uint32_t nr_streams;
	uint32_t max_kv_heads;
	uint32_t max_group; /* query heads for one KV head */
	bool has_windows;
	bool has_latent_dims;
	bool is_inner; /* it holds another model's latents, and is in no statistics */
	char weights_id[KVP_WEIGHTS_ID_BYTES];
	uint64_t token_bytes; /* dense KV */
	uint64_t min_scratch_bytes; /* for the largest unit of attention that cannot be split */
	uint64_t lossy_scratch_bytes; /* the part of a compression's that does not grow with length
				       */
	uint64_t extra_bytes; /* RoPE tables and token classes */
	uint8_t *token_classes; /* [nr_token_classes], or NULL */
	uint64_t nr_token_classes;
	struct kvp_stream *streams;
	struct kvp_layer layers[];
};

/* The lowest position that a query at @position sees through @window. */
static inline uint32_t kvp_window_start(uint32_t window, uint32_t position)
{
	return window ? kvp_excess((uint64_t)position + 1, window) : 0;
}

/* The first page of @stream that any layer's query at @position sees. */
static inline uint32_t kvp_stream_first_page(const struct kvp_model *model, uint32_t stream,
					     uint32_t position)
{
	return kvp_window_start(model->streams[stream].window, position) / model->page_tokens;
}

/* The layer that appends to the streams of layer @index. */
static inline uint32_t kvp_layer_source(const struct kvp_model *model, uint32_t index)
{
	return model->streams[model->layers[index].first_stream].layer;
}

/* The part of rows of latents that goes to the side of the values. */
static inline struct kvp_rows kvp_latent_rest(const struct kvp_layer *layer, struct kvp_rows rows)
{
	rows.data = (char *)rows.data + layer->layout.key_dim * kvp_format_bytes(rows.format);
	return rows;
}

bool kvp_model_has_rope(const struct kvp_model *model);

int kvp_model_layer(const struct kvp_model *model, uint32_t index, const struct kvp_layer **out);

/* Needs the lock. The class for @layer's pages of @format; NULL if out of memory. */
struct kvp_class *kvp_layer_class(struct kvp_pager *pager, const struct kvp_layer *layer,
				  uint8_t format, bool fine);

/* What such a page's frame takes. Needs no lock. */
uint32_t kvp_layer_frame_bytes(const struct kvp_pager *pager, const struct kvp_layer *layer,
			       uint8_t format, bool fine);

/* These need the lock. Creating may sleep. Work on its sequences takes at least @scratch_bytes. */
int kvp_model_create_inner(struct kvp_pager *pager, const struct kvp_model_desc *desc,
			   uint64_t scratch_bytes, struct kvp_model **out);
void kvp_model_put(struct kvp_model *model);

#endif
