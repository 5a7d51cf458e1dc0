/*
 * side.h - where a page of any format has its keys and its values.
 *
 *	keys		[page_tokens / 16][words of a key][16]
 *	values		[words of a channel][value_pitch]
 *	key steps	[page_tokens], under ROTATED
 *	value steps	[spans][page_tokens]
 *	value lows	[spans][page_tokens], except under ROTATED
 *
 * A side that is not quantized is as page.h has it, without steps or lows.
 *
 * A 32-bit word holds codes that attention adds up: consecutive channels of a
 * key, or consecutive tokens of a value's channel. They alternate between its
 * halves, so a shift and a mask leave a pair of 16-bit integers, which is what
 * a multiply-add instruction takes. Both products are then the same loop.
 */
#ifndef KVP_KERNELS_SIDE_H
#define KVP_KERNELS_SIDE_H

#include "kernels/quant.h"

/* Channels of a value that share a step under RANGED_32. Elsewhere, all do. */
#define KVP_SPAN_CHANNELS 32

struct kvp_side {
	void *data;
	uint16_t *steps; /* NULL if it has none */
	uint16_t *lows; /* likewise */
	uint32_t bits; /* of an element */
	enum kvp_code code;
	enum kvp_format type;
	enum kvp_scheme scheme;
};

KVP_ANYWHERE uint32_t kvp_code_top(uint32_t bits)
{
	return (1u << bits) - 1;
}

/* Of a word's codes, number @index has this many bits below it. */
KVP_ANYWHERE uint32_t kvp_code_shift(uint32_t bits, uint32_t index)
{
	return index % 2 * 16 + index / 2 * bits % 16;
}

KVP_ANYWHERE uint32_t kvp_key_words(const struct kvp_layout *layout, uint32_t bits)
{
	return (layout->key_dim * bits + 31) / 32;
}

/* A quantized key's first word. The next is KVP_TILE_TOKENS further on. */
KVP_ANYWHERE uint32_t *kvp_key_codes(const struct kvp_layout *layout, const struct kvp_side *keys,
				     uint32_t slot)
{
	return (uint32_t *)keys->data +
	       (slot - slot % KVP_TILE_TOKENS) * kvp_key_words(layout, keys->bits) +
	       slot % KVP_TILE_TOKENS;
}

/* The [value_pitch] words that a quantized value shares with its neighbours. */
KVP_ANYWHERE uint32_t *kvp_value_codes(const struct kvp_layout *layout,
				       const struct kvp_side *values, uint32_t slot)
{
	return (uint32_t *)values->data + slot * values->bits / 32 * layout->value_pitch;
}

KVP_ANYWHERE uint32_t kvp_span_channels(enum kvp_scheme scheme)
{
	return scheme == KVP_SCHEME_RANGED_32 ? KVP_SPAN_CHANNELS : KVP_LAYOUT_MAX_DIM;
}

KVP_ANYWHERE uint32_t kvp_value_spans(const struct kvp_layout *layout, enum kvp_scheme scheme)
{
	return scheme == KVP_SCHEME_RANGED_32 ? (layout->value_dim - 1) / KVP_SPAN_CHANNELS + 1 : 1;
}

enum kvp_part {
	KVP_PART_KEYS,
	KVP_PART_VALUES,
	KVP_PART_KEY_STEPS,
	KVP_PART_VALUE_STEPS,
	KVP_PART_VALUE_LOWS,
	KVP_NR_PARTS,
};

struct kvp_sides {
	struct kvp_side keys;
	struct kvp_side values;
	uint32_t starts[KVP_NR_PARTS + 1]; /* in bytes; the last is the page's size */
	uint8_t format;
};

KVP_ANYWHERE struct kvp_side kvp_side_make(uint8_t format, enum kvp_code code)
{
	const enum kvp_format type = kvp_format_type(format);
	const struct kvp_side side = {
		NULL, NULL, NULL, kvp_code_bits(code, type), code, type, kvp_format_scheme(format),
	};

	return side;
}

/* Does all that depends on the format alone. kvp_sides_place() must follow. */
KVP_ANYWHERE void kvp_sides_init(struct kvp_sides *sides, const struct kvp_layout *layout,
				 uint8_t format)
{
	const struct kvp_side keys = kvp_side_make(format, kvp_format_keys(format));
	const struct kvp_side values = kvp_side_make(format, kvp_format_values(format));
	const bool rotated = keys.scheme == KVP_SCHEME_ROTATED;
	const uint32_t nr_spans = values.code ? kvp_value_spans(layout, values.scheme) : 0;
	uint32_t token_bytes[KVP_NR_PARTS];

	token_bytes[KVP_PART_KEYS] = keys.code ?
					     kvp_key_words(layout, keys.bits) * sizeof(uint32_t) :
					     layout->key_dim * keys.bits / 8;
	token_bytes[KVP_PART_VALUES] = layout->value_pitch * values.bits / 8;
	token_bytes[KVP_PART_KEY_STEPS] = keys.code && rotated ? sizeof(uint16_t) : 0;
	token_bytes[KVP_PART_VALUE_STEPS] = nr_spans * sizeof(uint16_t);
	token_bytes[KVP_PART_VALUE_LOWS] = rotated ? 0 : nr_spans * sizeof(uint16_t);

	sides->keys = keys;
	sides->values = values;
	sides->format = format;
	sides->starts[0] = 0;
	for (int part = 0; part < KVP_NR_PARTS; part++)
		sides->starts[part + 1] =
			sides->starts[part] + token_bytes[part] * layout->page_tokens;
}

KVP_ANYWHERE void *kvp_part_at(const struct kvp_sides *sides, void *page, enum kvp_part part)
{
	return sides->starts[part] < sides->starts[part + 1] ? (char *)page + sides->starts[part] :
							       NULL;
}

KVP_ANYWHERE void kvp_sides_place(struct kvp_sides *sides, void *page)
{
	sides->keys.data = page;
	sides->values.data = (char *)page + sides->starts[KVP_PART_VALUES];
	sides->keys.steps = (uint16_t *)kvp_part_at(sides, page, KVP_PART_KEY_STEPS);
	sides->values.steps = (uint16_t *)kvp_part_at(sides, page, KVP_PART_VALUE_STEPS);
	sides->values.lows = (uint16_t *)kvp_part_at(sides, page, KVP_PART_VALUE_LOWS);
}

/* A token's codes, one for each channel. The arrays have room for KVP_LAYOUT_MAX_DIM. */
void kvp_key_unpack(const struct kvp_layout *layout, const struct kvp_side *keys, uint32_t slot,
		    uint16_t *codes);
void kvp_value_unpack(const struct kvp_layout *layout, const struct kvp_side *values, uint32_t slot,
		      uint16_t *codes);

/* Overwrites what follows the last code in @codes. */
void kvp_key_pack(const struct kvp_layout *layout, const struct kvp_side *keys, uint32_t slot,
		  uint16_t *codes);
void kvp_value_pack(const struct kvp_layout *layout, const struct kvp_side *values, uint32_t slot,
		    const uint16_t *codes);

KVP_ANYWHERE bool kvp_keys_alike(const struct kvp_side *a, const struct kvp_side *b,
				 bool same_scales)
{
	if (a->code != b->code)
		return false;
	return a->code ? a->scheme == b->scheme && same_scales : a->type == b->type;
}

KVP_ANYWHERE bool kvp_values_alike(const struct kvp_side *a, const struct kvp_side *b,
				   bool same_scales)
{
	return kvp_keys_alike(a, b, same_scales || b->scheme == KVP_SCHEME_RANGED_32);
}

/* Bit for bit, between sides that are coded alike. */
void kvp_key_copy(const struct kvp_layout *layout, const struct kvp_side *to, uint32_t to_slot,
		  const struct kvp_side *from, uint32_t from_slot);
void kvp_value_copy(const struct kvp_layout *layout, const struct kvp_side *to, uint32_t to_slot,
		    const struct kvp_side *from, uint32_t from_slot);

#endif
