/* side.c - get at the bits of one token in a page of any format. */
#include "kernels/side.h"

#include <string.h>

#include "kernels/floats.h"

size_t kvp_coded_page_bytes(const struct kvp_layout *layout, uint8_t format)
{
	struct kvp_sides sides;

	kvp_sides_init(&sides, layout, format);
	return sides.starts[KVP_NR_PARTS];
}

KVP_TEMPLATE void unpack_words(uint16_t *codes, const uint32_t *words, size_t nr_words,
			       uint32_t bits)
{
	for (size_t w = 0; w < nr_words; w++) {
		for (uint32_t shift = 0; shift < 16; shift += bits, codes += 2) {
			uint32_t pair =
				words[w * KVP_TILE_TOKENS] >> shift & kvp_code_top(bits) * 0x10001;

			memcpy(codes, &pair, sizeof(pair));
		}
	}
}

KVP_TEMPLATE void pack_words(uint32_t *words, const uint16_t *codes, size_t nr_words, uint32_t bits)
{
	for (size_t w = 0; w < nr_words; w++) {
		uint32_t word = 0, pair;

		for (uint32_t shift = 0; shift < 16; shift += bits, codes += 2) {
			memcpy(&pair, codes, sizeof(pair));
			word |= pair << shift;
		}
		words[w * KVP_TILE_TOKENS] = word;
	}
}

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "a pair's first code is its low half");

#define WITH_CONSTANT_BITS(function, to, from, count, bits) \
	((bits) == 8 ? function(to, from, count, 8) : \
	 (bits) == 4 ? function(to, from, count, 4) : \
		       function(to, from, count, 2))

void kvp_key_unpack(const struct kvp_layout *layout, const struct kvp_side *keys, uint32_t slot,
		    uint16_t *codes)
{
	WITH_CONSTANT_BITS(unpack_words, codes, kvp_key_codes(layout, keys, slot),
			   kvp_key_words(layout, keys->bits), keys->bits);
}

void kvp_key_pack(const struct kvp_layout *layout, const struct kvp_side *keys, uint32_t slot,
		  uint16_t *codes)
{
	for (uint32_t c = layout->key_dim; c * keys->bits % 32; c++)
		codes[c] = 0;
	WITH_CONSTANT_BITS(pack_words, kvp_key_codes(layout, keys, slot), codes,
			   kvp_key_words(layout, keys->bits), keys->bits);
}

void kvp_value_unpack(const struct kvp_layout *layout, const struct kvp_side *values, uint32_t slot,
		      uint16_t *codes)
{
	const uint32_t *words = kvp_value_codes(layout, values, slot);
	uint32_t shift = kvp_code_shift(values->bits, slot), top = kvp_code_top(values->bits);

	for (size_t c = 0, dim = layout->value_dim; c < dim; c++)
		codes[c] = words[c] >> shift & top;
}

void kvp_value_pack(const struct kvp_layout *layout, const struct kvp_side *values, uint32_t slot,
		    const uint16_t *codes)
{
	uint32_t *words = kvp_value_codes(layout, values, slot);
	uint32_t shift = kvp_code_shift(values->bits, slot);
	uint32_t others = ~(kvp_code_top(values->bits) << shift);

	for (size_t c = 0, dim = layout->value_dim; c < dim; c++)
		words[c] = (words[c] & others) | (uint32_t)codes[c] << shift;
}

void kvp_key_copy(const struct kvp_layout *layout, const struct kvp_side *to, uint32_t to_slot,
		  const struct kvp_side *from, uint32_t from_slot)
{
	if (to->code)
		kvp_copy_strided(kvp_key_codes(layout, to, to_slot), KVP_TILE_TOKENS,
				 kvp_key_codes(layout, from, from_slot), KVP_TILE_TOKENS,
				 kvp_key_words(layout, to->bits), sizeof(uint32_t));
	else
		kvp_copy_strided(kvp_key_at(layout, to->data, to->type, to_slot), KVP_TILE_TOKENS,
				 kvp_key_at(layout, from->data, from->type, from_slot),
				 KVP_TILE_TOKENS, layout->key_dim, kvp_format_bytes(to->type));
	if (to->steps)
		to->steps[to_slot] = from->steps[from_slot];
}

void kvp_value_copy(const struct kvp_layout *layout, const struct kvp_side *to, uint32_t to_slot,
		    const struct kvp_side *from, uint32_t from_slot)
{
	uint16_t codes[KVP_LAYOUT_MAX_DIM];

	if (!to->code) {
		memmove(kvp_value_at(layout, to->data, to->type, to_slot),
			kvp_value_at(layout, from->data, from->type, from_slot),
			layout->value_dim * kvp_format_bytes(to->type));
		return;
	}
	kvp_value_unpack(layout, from, from_slot, codes);
	kvp_value_pack(layout, to, to_slot, codes);
	for (uint32_t span = 0; span < kvp_value_spans(layout, to->scheme); span++) {
		uint32_t first = span * layout->page_tokens;

		to->steps[first + to_slot] = from->steps[first + from_slot];
		if (to->lows)
			to->lows[first + to_slot] = from->lows[first + from_slot];
	}
}
