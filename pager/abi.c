/* abi.c - take arguments from callers that were built against any version of the header. */
#include "pager/abi.h"

#include <assert.h>
#include <string.h>

#include "base/util.h"
#include "pager/model.h"

static_assert((int)KVP_F32 == KVP_FORMAT_F32 && (int)KVP_F16 == KVP_FORMAT_F16 &&
		      (int)KVP_BF16 == KVP_FORMAT_BF16,
	      "a dtype is also the number of its lossless format");
static_assert(KVP_MAX_HEAD_DIM == KVP_LAYOUT_MAX_DIM, "the kernels' limit is the public one");
static_assert(KVP_MAX_PAGE_TOKENS == KVP_LAYOUT_MAX_TOKENS, "likewise");

static int wrong_size(const char *name, uint32_t size)
{
	return kvp_fail(-EINVAL, "%s.size is %u; set it to the size of the struct", name, size);
}

static int size_of(const void *theirs, const char *name, uint32_t *size)
{
	int err = kvp_abi_require(theirs, name);

	if (err)
		return err;
	memcpy(size, theirs, sizeof(*size));
	if (*size < KVP_ABI_MIN_BYTES || *size > KVP_ABI_MAX_BYTES || *size % sizeof(uint32_t))
		return wrong_size(name, *size);
	return 0;
}

int kvp_abi_import(void *ours, size_t our_bytes, const void *theirs, const char *name)
{
	uint32_t size;
	int err = size_of(theirs, name, &size);

	if (err)
		return err;
	for (size_t i = our_bytes; i < size; i++)
		if (((const char *)theirs)[i])
			return kvp_fail(-E2BIG,
					"%s uses a field that kvpager " KVP_VERSION " lacks", name);
	memset(ours, 0, our_bytes);
	memcpy(ours, theirs, kvp_min(size, our_bytes));
	return 0;
}

int kvp_abi_check_items(const void *items, size_t our_bytes, const char *name)
{
	uint32_t size;

	if (kvp_abi_require(items, "items"))
		return -EINVAL;
	memcpy(&size, items, sizeof(size));
	if (size < our_bytes || size > KVP_ABI_MAX_BYTES || size % _Alignof(void *))
		return wrong_size(name, size);
	return 0;
}

int kvp_abi_export(void *theirs, const void *ours, size_t our_bytes, const char *name)
{
	uint32_t size;
	int err = size_of(theirs, name, &size);

	if (err)
		return err;
	memset(theirs, 0, size);
	memcpy(theirs, ours, kvp_min(size, our_bytes));
	memcpy(theirs, &size, sizeof(size));
	return 0;
}

int kvp_abi_rows(const struct kvp_tensor *tensor, const struct kvp_model *model, uint32_t nr_heads,
		 uint32_t dim, const char *name, struct kvp_rows *out)
{
	struct kvp_rows rows;

	if (!tensor || !tensor->data)
		return kvp_fail(-EINVAL, "the %s tensor has no data", name);
	if (tensor->dtype > KVP_BF16)
		return kvp_fail(-EINVAL, "the %s tensor has the unknown dtype %u", name,
				tensor->dtype);
	if (tensor->memory > KVP_MEMORY_DEVICE)
		return kvp_fail(-EINVAL, "the %s tensor is in the unknown memory %u", name,
				tensor->memory);
	if (tensor->memory && model->pager->backend->host_memory)
		return kvp_fail(-EINVAL,
				"the %s tensor is on a device, but the pager has none; give it a "
				"device budget",
				name);
	rows = (struct kvp_rows){ tensor->data, tensor->token_stride, tensor->head_stride,
				  tensor->dtype ? tensor->dtype : model->format, tensor->memory };
	if ((uintptr_t)rows.data % kvp_format_bytes(rows.format))
		return kvp_fail(-EINVAL, "the %s tensor is not aligned to its element size", name);
	if (!rows.token_stride && !rows.head_stride) {
		rows.token_stride = (int64_t)nr_heads * dim;
		rows.head_stride = dim;
	}
	*out = rows;
	return 0;
}

int kvp_abi_layer_rows(const struct kvp_model *model, const struct kvp_layer *layer,
		       const struct kvp_tensor *keys, const struct kvp_tensor *values,
		       struct kvp_rows *key_rows, struct kvp_rows *value_rows)
{
	int err = 0;

	/* The cache packs a latent's two sides apart, as it does any layer's. */
	if (layer->latent_dim && keys && !(values && values->data)) {
		err = kvp_abi_rows(keys, model, 1, layer->latent_dim, "latent", key_rows);
		if (!err)
			*value_rows = kvp_latent_rest(layer, *key_rows);
		return err;
	}
	if (keys)
		err = kvp_abi_rows(keys, model, layer->nr_kv_heads, layer->layout.key_dim, "key",
				   key_rows);
	if (!err && values)
		err = kvp_abi_rows(values, model, layer->nr_kv_heads, layer->layout.value_dim,
				   "value", value_rows);
	return err;
}

int kvp_abi_check_latent(const struct kvp_layer *layer, const struct kvp_tensor *values)
{
	if (layer->latent_dim && values && values->data)
		return kvp_fail(-EINVAL, "the layer holds latents, which go in the place of keys; "
					 "it has no values");
	return 0;
}
