/* page.c - copy tokens between callers' rows and pages. */
#include "kernels/page.h"

#include <string.h>

#include "base/half.h"
#include "base/util.h"
#include "base/watch.h"

struct kvp_layout kvp_layout_make(uint32_t page_tokens, uint32_t key_dim, uint32_t value_dim)
{
	uint32_t value_pitch = kvp_round_up(value_dim, KVP_VALUE_ALIGN);

	return (struct kvp_layout){ page_tokens, key_dim, value_dim, value_pitch, 2 * value_pitch };
}

/* A loop for each format, so that each can be vectorized. */
static void widen(float *restrict to, const uint16_t *restrict from, enum kvp_format format,
		  size_t nr_elements)
{
	if (format == KVP_FORMAT_F16)
		for (size_t i = 0; i < nr_elements; i++)
			to[i] = kvp_f16_to_float(from[i]);
	else
		for (size_t i = 0; i < nr_elements; i++)
			to[i] = kvp_bf16_to_float(from[i]);
}

static void narrow(uint16_t *restrict to, enum kvp_format format, const float *restrict from,
		   size_t nr_elements)
{
	if (format == KVP_FORMAT_F16)
		for (size_t i = 0; i < nr_elements; i++)
			to[i] = kvp_float_to_f16(from[i]);
	else
		for (size_t i = 0; i < nr_elements; i++)
			to[i] = kvp_float_to_bf16(from[i]);
}

void kvp_convert(void *to, enum kvp_format to_format, const void *from, enum kvp_format from_format,
		 size_t nr_elements)
{
	if (to_format == from_format) {
		memcpy(to, from, nr_elements * kvp_format_bytes(to_format));
	} else if (to_format == KVP_FORMAT_F32) {
		widen(to, from, from_format, nr_elements);
	} else if (from_format == KVP_FORMAT_F32) {
		narrow(to, to_format, from, nr_elements);
	} else {
		for (size_t i = 0; i < nr_elements; i++) {
			float value;

			widen(&value, (const uint16_t *)from + i, from_format, 1);
			narrow((uint16_t *)to + i, to_format, &value, 1);
		}
	}
}

static void *key_at(const struct kvp_layout *layout, const struct kvp_page_io *io, uint32_t token)
{
	return kvp_key_at(layout, io->page, io->format, io->first_slot + token);
}

static void *value_at(const struct kvp_layout *layout, const struct kvp_page_io *io, uint32_t token)
{
	return kvp_value_at(layout, (char *)io->page + kvp_value_offset(layout, io->format),
			    io->format, io->first_slot + token);
}

void kvp_page_store(const struct kvp_layout *layout, const struct kvp_page_io *io)
{
	bool covers_page =
		io->nr_slots == layout->page_tokens && layout->value_pitch == layout->value_dim;
	float key[KVP_LAYOUT_MAX_DIM];

	kvp_watch_write(io->page);
	if (io->first_slot == 0 && !covers_page)
		memset(io->page, 0, kvp_page_bytes(layout, io->format));
	for (uint32_t t = 0; t < io->nr_slots; t++) {
		kvp_convert(key, io->format, kvp_rows_at(io->keys, t, 0).data, io->keys.format,
			    layout->key_dim);
		kvp_copy_strided(key_at(layout, io, t), KVP_TILE_TOKENS, key, 1, layout->key_dim,
				 kvp_format_bytes(io->format));
		kvp_convert(value_at(layout, io, t), io->format, kvp_rows_at(io->values, t, 0).data,
			    io->values.format, layout->value_dim);
	}
}

void kvp_page_load(const struct kvp_layout *layout, const struct kvp_page_io *io)
{
	float key[KVP_LAYOUT_MAX_DIM];

	kvp_watch_read(io->page);
	for (uint32_t t = 0; io->keys.data && t < io->nr_slots; t++) {
		kvp_copy_strided(key, 1, key_at(layout, io, t), KVP_TILE_TOKENS, layout->key_dim,
				 kvp_format_bytes(io->format));
		kvp_convert(kvp_rows_at(io->keys, t, 0).data, io->keys.format, key, io->format,
			    layout->key_dim);
	}
	for (uint32_t t = 0; io->values.data && t < io->nr_slots; t++)
		kvp_convert(kvp_rows_at(io->values, t, 0).data, io->values.format,
			    value_at(layout, io, t), io->format, layout->value_dim);
}
