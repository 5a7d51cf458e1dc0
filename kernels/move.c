/* move.c - take tokens from one page to another, recoding only what must be. */
#include "base/watch.h"
#include "kernels/codec.h"
#include "kernels/floats.h"
#include "kernels/kernel.h"
#include "kernels/transpose.h"

/* One of a move's two pages. */
struct end {
	struct kvp_codec codec;
	struct kvp_sides sides;
	struct kvp_channels channels;
};

/* How keys differ from values. */
struct side_ops {
	void (*copy)(const struct kvp_layout *layout, const struct kvp_side *to, uint32_t to_slot,
		     const struct kvp_side *from, uint32_t from_slot);
	void (*decode)(const struct kvp_codec *codec, uint32_t slot, float *token);
	void (*encode)(const struct kvp_codec *codec, uint32_t slot, const float *token);
};

static const struct side_ops key_ops = { kvp_key_copy, kvp_key_decode, kvp_key_encode };
static const struct side_ops value_ops = { kvp_value_copy, kvp_value_decode, kvp_value_encode };

/* What a move does to one side. */
struct route {
	const struct side_ops *ops;
	const struct kvp_side *from_side;
	const struct kvp_side *to_side;
	uint32_t dim;
	bool copies;
};

struct loss {
	float energy;
	float error;
};

static void end_init(struct end *end, const struct kvp_kernel *kernel,
		     const struct kvp_layout *layout, const struct kvp_coded_page *page)
{
	kvp_sides_init(&end->sides, layout, page->format);
	kvp_sides_place(&end->sides, page->data);
	end->codec = (struct kvp_codec){ layout, &end->sides, &end->channels, kernel->coding };
}

static void read_scales(struct end *end, const struct kvp_coded_page *page)
{
	if (kvp_format_is_quantized(page->format))
		kvp_scales_widen(page->scales, end->codec.layout, kvp_format_scheme(page->format),
				 end->codec.ops->convert, &end->channels);
}

static struct loss move_side(const struct kvp_move *move, uint32_t token, const struct route *route,
			     const struct kvp_codec *from, const struct kvp_codec *to)
{
	uint32_t from_slot = move->from_slots[token], to_slot = move->to_slots[token];
	float before[KVP_LAYOUT_MAX_DIM], change[KVP_LAYOUT_MAX_DIM];

	if (route->copies) {
		route->ops->copy(to->layout, route->to_side, to_slot, route->from_side, from_slot);
		return (struct loss){ 0 };
	}
	route->ops->decode(from, from_slot, before);
	route->ops->encode(to, to_slot, before);
	if (!move->errors)
		return (struct loss){ 0 };
	route->ops->decode(to, to_slot, change);
	for (size_t c = 0; c < route->dim; c++)
		change[c] -= before[c];
	return (struct loss){ kvp_floats_dot(before, before, route->dim),
			      kvp_floats_dot(change, change, route->dim) };
}

/* Whether a whole tile of @slots, in order, starts at @token. */
static bool starts_tile(const struct kvp_move *move, const uint8_t *slots, uint32_t token)
{
	if (slots[token] % KVP_TILE_TOKENS || move->nr_tokens - token < KVP_TILE_TOKENS)
		return false;
	for (uint32_t i = 1; i < KVP_TILE_TOKENS; i++)
		if (slots[token + i] != slots[token] + i)
			return false;
	return true;
}

static bool widens_tile(const struct kvp_move *move, uint32_t token)
{
	return move->to.format == KVP_FORMAT_F32 && !move->errors &&
	       move->from.data != move->to.data && starts_tile(move, move->to_slots, token) &&
	       starts_tile(move, move->from_slots, token);
}

/* kvp_decode_tile() would round otherwise, and a token must read the same alone as in a tile. */
static void widen_tile(const struct kvp_codec *to, uint32_t to_slot, const struct kvp_codec *from,
		       uint32_t from_slot)
{
	const struct kvp_layout *layout = from->layout;
	const struct kvp_side *keys = &from->sides->keys;
	const size_t dim = layout->key_dim;
	float *tile = kvp_key_at(layout, to->sides->keys.data, KVP_FORMAT_F32, to_slot);
	float rows[KVP_TILE_TOKENS * KVP_LAYOUT_MAX_DIM];

	if (keys->code) {
		for (uint32_t t = 0; t < KVP_TILE_TOKENS; t++)
			kvp_key_decode(from, from_slot + t, rows + t * dim);
		kvp_tile_from_rows(tile, rows, (int64_t)dim, dim);
	} else {
		from->ops->convert(tile, KVP_FORMAT_F32,
				   kvp_key_at(layout, keys->data, keys->type, from_slot),
				   keys->type, KVP_TILE_TOKENS * dim);
	}
	for (uint32_t t = 0; t < KVP_TILE_TOKENS; t++)
		kvp_value_decode(
			from, from_slot + t,
			kvp_value_at(layout, to->sides->values.data, KVP_FORMAT_F32, to_slot + t));
}

void kvp_page_move(const struct kvp_kernel *kernel, const struct kvp_layout *layout,
		   const struct kvp_move *move)
{
	bool same_scales = move->from.scales == move->to.scales;
	struct end from, to;
	struct route keys = { &key_ops, &from.sides.keys, &to.sides.keys, .dim = layout->key_dim };
	struct route values = { &value_ops, &from.sides.values, &to.sides.values,
				.dim = layout->value_dim };

	kvp_watch_read(move->from.data);
	kvp_watch_write(move->to.data);
	end_init(&from, kernel, layout, &move->from);
	end_init(&to, kernel, layout, &move->to);
	keys.copies = kvp_keys_alike(keys.from_side, keys.to_side, same_scales);
	values.copies = kvp_values_alike(values.from_side, values.to_side, same_scales);
	if (!keys.copies || !values.copies) {
		read_scales(&from, &move->from);
		read_scales(&to, &move->to);
	}
	for (uint32_t t = 0; t < move->nr_tokens; t++) {
		struct loss key, value;

		if (widens_tile(move, t)) {
			widen_tile(&to.codec, move->to_slots[t], &from.codec, move->from_slots[t]);
			t += KVP_TILE_TOKENS - 1;
			continue;
		}
		key = move_side(move, t, &keys, &from.codec, &to.codec);
		value = move_side(move, t, &values, &from.codec, &to.codec);
		if (move->errors)
			move->errors[move->to_slots[t]] =
				(struct kvp_coding_error){ key.energy, key.error, value.energy,
							   value.error };
	}
}
