/* convert.c - take rows of keys and values to latents and back. */
#include "pager/latent/latent.h"

static const struct kvp_projection *projection_of(const struct kvp_converter *converter,
						  enum kvp_half half)
{
	return &converter->seq->policy->spec.projections->layers[converter->layer].halves[half];
}

static struct kvp_matrices matrices_of(const struct kvp_converter *converter, enum kvp_half half)
{
	return kvp_matrices_in(converter->seq->policy->spec.projections->block,
			       projection_of(converter, half));
}

static const struct kvp_layer *layer_of(const struct kvp_converter *converter)
{
	return &converter->seq->model->layers[converter->layer];
}

void kvp_converter_carve(struct kvp_converter *converter, struct kvp_carving *carving,
			 uint32_t nr_tokens, uint32_t nr_dense)
{
	const struct kvp_seq *seq = converter->seq;
	const uint32_t nr_slices = seq->latent->model->layers[converter->layer].nr_kv_heads;
	const uint32_t nr_heads = layer_of(converter)->nr_kv_heads;
	const bool on_device = !seq->pager->backend->host_memory;

	for (enum kvp_half half = KVP_KEYS; half < KVP_NR_HALVES; half++) {
		const struct kvp_projection *projection = projection_of(converter, half);

		converter->latents[half] = kvp_carve_rows(carving, nr_tokens, nr_slices,
							  projection->rank / nr_slices, on_device);
		converter->dense[half] = (struct kvp_rows){ 0 };
		if (half < nr_dense)
			converter->dense[half] =
				kvp_carve_rows(carving, nr_tokens, nr_heads,
					       projection->width / nr_heads, on_device);
	}
}

static int turn(const struct kvp_converter *converter, uint32_t position, uint32_t nr_tokens,
		bool backward)
{
	struct kvp_backend *backend = converter->seq->pager->backend;
	const struct kvp_layer *layer = layer_of(converter);
	const struct kvp_turning turning = {
		converter->dense[KVP_KEYS], layer->rope, position, nr_tokens,
		layer->nr_kv_heads,	    backward
	};

	if (!layer->rope)
		return 0;
	return backend->ops->turn(backend, converter->order, converter->executor, &turning);
}

static int multiply(const struct kvp_converter *converter, const struct kvp_product *product)
{
	struct kvp_backend *backend = converter->seq->pager->backend;

	return backend->ops->multiply(backend, converter->order, converter->executor, product);
}

int kvp_converter_project(const struct kvp_converter *converter, uint32_t position,
			  uint32_t nr_tokens)
{
	int err = turn(converter, position, nr_tokens, true);

	for (enum kvp_half half = KVP_KEYS; !err && half < KVP_NR_HALVES; half++)
		err = multiply(converter, &(struct kvp_product){
						  .in = converter->dense[half],
						  .out = converter->latents[half],
						  .matrix = matrices_of(converter, half).down,
						  .bias = matrices_of(converter, half).down_bias,
						  .nr_tokens = nr_tokens,
						  .nr_heads = 1,
						  .group = 1,
						  .depth = projection_of(converter, half)->width,
						  .width = projection_of(converter, half)->rank,
					  });
	return err;
}

/* For all heads side by side. */
static struct kvp_product upward(const struct kvp_converter *converter, enum kvp_half half,
				 uint32_t nr_tokens)
{
	return (struct kvp_product){
		.in = converter->latents[half],
		.out = converter->dense[half],
		.matrix = matrices_of(converter, half).up,
		.bias = matrices_of(converter, half).up_bias,
		.nr_tokens = nr_tokens,
		.nr_heads = 1,
		.group = 1,
		.depth = projection_of(converter, half)->rank,
		.width = projection_of(converter, half)->width,
	};
}

int kvp_converter_expand(const struct kvp_converter *converter, uint32_t position,
			 uint32_t nr_tokens)
{
	int err = 0;

	for (enum kvp_half half = KVP_KEYS; !err && half < KVP_NR_HALVES; half++) {
		const struct kvp_product product = upward(converter, half, nr_tokens);

		if (product.out.data)
			err = multiply(converter, &product);
	}
	return err ? err : turn(converter, position, nr_tokens, false);
}

/* A row's weights add up to 1, so the bias is added whole. */
int kvp_converter_expand_sums(const struct kvp_converter *converter, struct kvp_rows sums,
			      struct kvp_rows values, uint32_t nr_queries)
{
	const struct kvp_layer *layer = layer_of(converter);
	struct kvp_product product = upward(converter, KVP_VALUES, nr_queries);

	product.in = sums;
	product.out = values;
	product.nr_heads = layer->nr_q_heads;
	product.group = layer->nr_q_heads / layer->nr_kv_heads;
	product.width = layer->layout.value_dim;
	return multiply(converter, &product);
}
