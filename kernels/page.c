/* page.c - copy tokens between callers' rows and pages. */
#include "kernels/page.h"

#include <string.h>

#include "base/half.h"
#include "base/util.h"
#include "base/watch.h"
#include "kernels/transpose.h"

struct kvp_layout kvp_layout_make(uint32_t page_tokens, uint32_t key_dim, uint32_t value_dim)
{
	uint32_t value_pitch = kvp_round_up(value_dim, KVP_VALUE_ALIGN);

	return (struct kvp_layout){ page_tokens, key_dim, value_dim, value_pitch, 2 * value_pitch };
}

/* A loop for each format, so that each can be vectorized. */
KVP_WIDE_LOOPS static void widen(float *restrict to, const uint16_t *restrict from,
				 enum kvp_format format, size_t nr_elements)
{
	if (format == KVP_FORMAT_F16)
		for (size_t i = 0; i < nr_elements; i++)
			to[i] = kvp_f16_to_float(from[i]);
	else
		for (size_t i = 0; i < nr_elements; i++)
			to[i] = kvp_bf16_to_float(from[i]);
}

KVP_WIDE_LOOPS static void narrow(uint16_t *restrict to, enum kvp_format format,
				  const float *restrict from, size_t nr_elements)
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
		for (size_t i = 0; i < nr_elements; i += KVP_LAYOUT_MAX_DIM) {
			size_t count = kvp_min(nr_elements - i, KVP_LAYOUT_MAX_DIM);
			float values[KVP_LAYOUT_MAX_DIM];

			widen(values, (const uint16_t *)from + i, from_format, count);
			narrow((uint16_t *)to + i, to_format, values, count);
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

static bool starts_float_tile(const struct kvp_page_io *io, uint32_t token)
{
	return io->keys.format == KVP_FORMAT_F32 && !((io->first_slot + token) % KVP_TILE_TOKENS) &&
	       io->nr_slots - token >= KVP_TILE_TOKENS;
}

/* Both copy the key of @token, or those of its whole tile, and return how many. */
static uint32_t store_keys(const struct kvp_layout *layout, const struct kvp_page_io *io,
			   uint32_t token)
{
	void *to = key_at(layout, io, token), *from = kvp_rows_at(io->keys, token, 0).data;
	const size_t dim = layout->key_dim;
	float keys[KVP_TILE_TOKENS * KVP_LAYOUT_MAX_DIM];

	if (!starts_float_tile(io, token)) {
		kvp_convert(keys, io->format, from, io->keys.format, dim);
		kvp_copy_strided(to, KVP_TILE_TOKENS, keys, 1, dim, kvp_format_bytes(io->format));
		return 1;
	}
	kvp_tile_from_rows(io->format == KVP_FORMAT_F32 ? to : keys, from, io->keys.token_stride,
			   dim);
	if (io->format != KVP_FORMAT_F32)
		narrow(to, io->format, keys, KVP_TILE_TOKENS * dim);
	return KVP_TILE_TOKENS;
}

static uint32_t load_keys(const struct kvp_layout *layout, const struct kvp_page_io *io,
			  uint32_t token)
{
	void *from = key_at(layout, io, token), *to = kvp_rows_at(io->keys, token, 0).data;
	const size_t dim = layout->key_dim;
	float keys[KVP_TILE_TOKENS * KVP_LAYOUT_MAX_DIM];

	if (!starts_float_tile(io, token)) {
		kvp_copy_strided(keys, 1, from, KVP_TILE_TOKENS, dim, kvp_format_bytes(io->format));
		kvp_convert(to, io->keys.format, keys, io->format, dim);
		return 1;
	}
	if (io->format != KVP_FORMAT_F32)
		widen(keys, from, io->format, KVP_TILE_TOKENS * dim);
	kvp_tile_to_rows(to, io->keys.token_stride, io->format == KVP_FORMAT_F32 ? from : keys,
			 dim);
	return KVP_TILE_TOKENS;
}

void kvp_page_store(const struct kvp_layout *layout, const struct kvp_page_io *io)
{
	bool covers_page =
		io->nr_slots == layout->page_tokens && layout->value_pitch == layout->value_dim;

	kvp_watch_write(io->page);
	if (io->first_slot == 0 && !covers_page)
		memset(io->page, 0, kvp_page_bytes(layout, io->format));
	for (uint32_t t = 0; t < io->nr_slots;)
		t += store_keys(layout, io, t);
	for (uint32_t t = 0; t < io->nr_slots; t++)
		kvp_convert(value_at(layout, io, t), io->format, kvp_rows_at(io->values, t, 0).data,
			    io->values.format, layout->value_dim);
}

void kvp_page_load(const struct kvp_layout *layout, const struct kvp_page_io *io)
{
	kvp_watch_read(io->page);
	for (uint32_t t = 0; io->keys.data && t < io->nr_slots;)
		t += load_keys(layout, io, t);
	for (uint32_t t = 0; io->values.data && t < io->nr_slots; t++)
		kvp_convert(kvp_rows_at(io->values, t, 0).data, io->values.format,
			    value_at(layout, io, t), io->format, layout->value_dim);
}
