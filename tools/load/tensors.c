/* tensors.c - an engine's arrays, which the pager finds on the device if there is one. */
#include "tools/load/tensors.h"

#include <errno.h>
#include <stdlib.h>

#include "base/error.h"
#include "base/util.h"
#include "kernels/page.h"
#include "tools/load/synth.h"

struct shape {
	size_t nr_tokens;
	uint32_t token_elements;
	enum kvp_dtype dtype;
};

static int array_init(struct kvp_tensors *tensors, enum kvp_array array, struct shape shape)
{
	size_t token_bytes = shape.token_elements * kvp_format_bytes((enum kvp_format)shape.dtype);

	tensors->arrays[array].token_bytes = token_bytes;
	tensors->arrays[array].dtype = shape.dtype;
	tensors->arrays[array].host = calloc(kvp_max(shape.nr_tokens, 1), token_bytes);
	if (!tensors->arrays[array].host)
		return kvp_fail(-ENOMEM, "out of memory");
	if (!tensors->gpu)
		return 0;
	return kvp_accel_alloc(tensors->gpu, KVP_ACCEL_DEVICE, shape.nr_tokens * token_bytes,
			       &tensors->arrays[array].device);
}

int kvp_tensors_init(struct kvp_tensors *tensors, const struct kvp_load_config *config)
{
	const struct kvp_geometry *geometry = &config->geometry;
	uint32_t nr_q_heads = geometry->nr_q_heads, nr_kv_heads = geometry->nr_kv_heads;
	size_t piece_tokens = kvp_max(kvp_piece_tokens(geometry), config->batch);
	size_t nr_queries = kvp_max(config->batch, config->promise.lossy ? config->chunk : 0);
	const struct shape shapes[KVP_NR_ARRAYS] = {
		[KVP_ARRAY_KEYS] = { piece_tokens, nr_kv_heads * geometry->key_dim,
				     geometry->dtype },
		[KVP_ARRAY_VALUES] = { piece_tokens, nr_kv_heads * geometry->value_dim,
				       geometry->dtype },
		[KVP_ARRAY_QUERIES] = { nr_queries, nr_q_heads * geometry->key_dim,
					geometry->on_device ? geometry->dtype : KVP_F32 },
		[KVP_ARRAY_OUTPUTS] = { nr_queries, nr_q_heads * geometry->value_dim, KVP_F32 },
		[KVP_ARRAY_KEPT_OUTPUTS] = { config->batch, nr_q_heads * geometry->value_dim,
					     KVP_F32 },
		[KVP_ARRAY_KEPT_LOG_SUM_EXPS] = { config->batch, nr_q_heads, KVP_F32 },
	};
	int err = 0;

	*tensors = (struct kvp_tensors){ .piece_tokens = piece_tokens };
	if (config->device)
		err = kvp_accel_open(config->device, &tensors->gpu);
	for (int i = 0; !err && i < KVP_NR_ARRAYS; i++)
		err = array_init(tensors, i, shapes[i]);
	return err;
}

void kvp_tensors_destroy(struct kvp_tensors *tensors)
{
	for (int i = 0; i < KVP_NR_ARRAYS; i++) {
		kvp_accel_free(tensors->gpu, KVP_ACCEL_DEVICE, tensors->arrays[i].device);
		free(tensors->arrays[i].host);
	}
	kvp_accel_close(tensors->gpu);
	*tensors = (struct kvp_tensors){ 0 };
}

void *kvp_tensors_host(const struct kvp_tensors *tensors, enum kvp_array array, size_t first)
{
	return (char *)tensors->arrays[array].host + first * tensors->arrays[array].token_bytes;
}

struct kvp_tensor kvp_tensors_view(const struct kvp_tensors *tensors, enum kvp_array array,
				   size_t first)
{
	char *base = tensors->gpu ? tensors->arrays[array].device : tensors->arrays[array].host;

	return (struct kvp_tensor){
		.data = base + first * tensors->arrays[array].token_bytes,
		.dtype = tensors->arrays[array].dtype,
		.memory = tensors->gpu ? KVP_MEMORY_DEVICE : KVP_MEMORY_HOST,
	};
}

int kvp_tensors_send(const struct kvp_tensors *tensors, enum kvp_array array, size_t nr_tokens)
{
	if (!tensors->gpu)
		return 0;
	return kvp_accel_send(tensors->gpu, tensors->arrays[array].device,
			      tensors->arrays[array].host,
			      nr_tokens * tensors->arrays[array].token_bytes);
}

int kvp_tensors_fetch(const struct kvp_tensors *tensors, enum kvp_array array, size_t nr_tokens)
{
	if (!tensors->gpu)
		return 0;
	return kvp_accel_fetch(tensors->gpu, tensors->arrays[array].host,
			       tensors->arrays[array].device,
			       nr_tokens * tensors->arrays[array].token_bytes);
}
