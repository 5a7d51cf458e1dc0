/*
 * page.h - how a page lays its keys and values out, in memory and on disk.
 *
 *	keys	[page_tokens / 16][key_dim][16]
 *	values	[page_tokens][value_pitch]
 *
 * With keys transposed, one query element scores 16 tokens at a time and
 * neither product needs a horizontal sum. A value's padding is zero.
 */
#ifndef KVP_KERNELS_PAGE_H
#define KVP_KERNELS_PAGE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#include "base/anywhere.h"

#define KVP_TILE_TOKENS 16
#define KVP_VALUE_ALIGN 16
#define KVP_LAYOUT_MAX_DIM 256
#define KVP_LAYOUT_MAX_TOKENS 256

enum kvp_format {
	KVP_FORMAT_F32 = 1,
	KVP_FORMAT_F16 = 2,
	KVP_FORMAT_BF16 = 3,
};

struct kvp_layout {
	uint32_t page_tokens;
	uint32_t key_dim;
	uint32_t value_dim;
	uint32_t value_pitch;
	uint32_t state_values; /* twice value_pitch, or once if no page is rotated: see kernel.h */
};

/* One entry of the flat table that kernels read. */
struct kvp_page_ref {
	void *data;
	uint32_t position; /* of slot 0 */
	uint16_t nr_tokens;
	uint8_t format;
	uint8_t owner_bits; /* the table's owner's; kernels ignore them */
};

/* A caller's [token][head][dim] array. Strides count elements. */
struct kvp_rows {
	void *data;
	int64_t token_stride;
	int64_t head_stride;
	enum kvp_format format;
	bool on_device;
};

/* Slots of one page and the rows, of one head, that they are copied from or to. */
struct kvp_page_io {
	void *page;
	enum kvp_format format;
	uint32_t first_slot;
	uint32_t nr_slots;
	struct kvp_rows keys;
	struct kvp_rows values;
};

KVP_ANYWHERE size_t kvp_format_bytes(enum kvp_format format)
{
	return format == KVP_FORMAT_F32 ? 4 : 2;
}

KVP_ANYWHERE size_t kvp_value_offset(const struct kvp_layout *layout, enum kvp_format format)
{
	return (size_t)layout->page_tokens * layout->key_dim * kvp_format_bytes(format);
}

KVP_ANYWHERE size_t kvp_page_bytes(const struct kvp_layout *layout, enum kvp_format format)
{
	return (size_t)layout->page_tokens * (layout->key_dim + layout->value_pitch) *
	       kvp_format_bytes(format);
}

/* A key's first channel among a page's @keys. The next is KVP_TILE_TOKENS further on. */
KVP_ANYWHERE void *kvp_key_at(const struct kvp_layout *layout, void *keys, enum kvp_format format,
			      size_t slot)
{
	size_t in_tile = slot % KVP_TILE_TOKENS;

	return (char *)keys +
	       ((slot - in_tile) * layout->key_dim + in_tile) * kvp_format_bytes(format);
}

KVP_ANYWHERE void *kvp_value_at(const struct kvp_layout *layout, void *values,
				enum kvp_format format, size_t slot)
{
	return (char *)values + slot * layout->value_pitch * kvp_format_bytes(format);
}

/* Steps count elements. Each branch has a constant size, so the copies are single moves. */
static inline void kvp_copy_strided(void *to, size_t to_step, const void *from, size_t from_step,
				    size_t nr_elements, size_t element_bytes)
{
	if (element_bytes == 4) {
		KVP_CPU_UNROLL(8)
		for (size_t i = 0; i < nr_elements; i++)
			memmove((char *)to + i * to_step * 4,
				(const char *)from + i * from_step * 4, 4);
	} else {
		KVP_CPU_UNROLL(8)
		for (size_t i = 0; i < nr_elements; i++)
			memmove((char *)to + i * to_step * 2,
				(const char *)from + i * from_step * 2, 2);
	}
}

/* The part of @rows that starts at [@token][@head]. */
KVP_ANYWHERE struct kvp_rows kvp_rows_at(struct kvp_rows rows, int64_t token, int64_t head)
{
	rows.data = (char *)rows.data + (token * rows.token_stride + head * rows.head_stride) *
						(int64_t)kvp_format_bytes(rows.format);
	return rows;
}

struct kvp_layout kvp_layout_make(uint32_t page_tokens, uint32_t key_dim, uint32_t value_dim);

/* Equal formats are copied bit for bit. */
typedef void kvp_convert_fn(void *to, enum kvp_format to_format, const void *from,
			    enum kvp_format from_format, size_t nr_elements);
kvp_convert_fn kvp_convert;

/* Writing slot 0 starts the page afresh: nothing of the frame's last owner remains. */
void kvp_page_store(const struct kvp_layout *layout, const struct kvp_page_io *io);

/* Skips keys or values whose data is NULL. */
void kvp_page_load(const struct kvp_layout *layout, const struct kvp_page_io *io);

#endif
