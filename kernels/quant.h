/*
 * quant.h - quantized pages, and moving tokens between pages of any formats.
 *
 * A quantized page holds integer codes and a little for each token. What
 * belongs to channels is in a block of scales, which many pages may share.
 * Given the scales, each token is coded alone, so it moves without new loss.
 *
 * With b bits, a code is in [0, top], top = 2^b - 1, and mid = top / 2:
 *
 *  ROTATED	key   = offset[c] + scale[c] * hadamard(step[t] * (code - mid))[c]
 *		value = hadamard(offset + scale * step[t] * (code - mid))[c]
 *  RANGED	key   = offset[c] + scale[c] * code / top
 *		value = scale[c] * (low[t] + step[t] * code)
 *  RANGED_32	key   as RANGED
 *		value = low[t][c / 32] + step[t][c / 32] * code
 *
 * Offsets, scales, steps and lows are f16. The Hadamard transform is orthonormal.
 */
#ifndef KVP_KERNELS_QUANT_H
#define KVP_KERNELS_QUANT_H

#include "kernels/page.h"

enum kvp_code {
	KVP_CODE_FLOAT, /* not quantized */
	KVP_CODE_INT8,
	KVP_CODE_INT4,
	KVP_CODE_INT2,
	KVP_NR_CODES,
};

enum kvp_scheme {
	KVP_SCHEME_ROTATED,
	KVP_SCHEME_RANGED, /* ZipCache's */
	KVP_SCHEME_RANGED_32, /* KIVI's */
};

/* A page's format is one byte. With nothing quantized, it equals its float type. */
KVP_ANYWHERE uint8_t kvp_format_make(enum kvp_format type, enum kvp_code keys, enum kvp_code values,
				     enum kvp_scheme scheme)
{
	return type | (keys || values ? keys << 2 | values << 4 | scheme << 6 : 0);
}

KVP_ANYWHERE enum kvp_format kvp_format_type(uint8_t format)
{
	return (enum kvp_format)(format & 3);
}

KVP_ANYWHERE enum kvp_code kvp_format_keys(uint8_t format)
{
	return (enum kvp_code)(format >> 2 & 3);
}

KVP_ANYWHERE enum kvp_code kvp_format_values(uint8_t format)
{
	return (enum kvp_code)(format >> 4 & 3);
}

KVP_ANYWHERE enum kvp_scheme kvp_format_scheme(uint8_t format)
{
	return (enum kvp_scheme)(format >> 6);
}

KVP_ANYWHERE bool kvp_format_is_quantized(uint8_t format)
{
	return format > KVP_FORMAT_BF16;
}

KVP_ANYWHERE uint32_t kvp_code_bits(enum kvp_code code, enum kvp_format type)
{
	return code ? 16u >> code : 8 * kvp_format_bytes(type);
}

/* The size of a page of any format. */
size_t kvp_coded_page_bytes(const struct kvp_layout *layout, uint8_t format);

/* Constant once fitted, and good for any codes of its scheme. */
struct kvp_scales {
	uint32_t refs; /* the owner's; kernels ignore these two */
	uint32_t len_bytes;
	void *copy; /* a device backend's, made when it first needs one; starts as NULL */
	uint16_t halves[];
};

/*
 * A block holds key offsets, key scales, value scales and value offsets. RANGED
 * ends before the last of these, and RANGED_32 before the last two.
 */
KVP_ANYWHERE uint32_t kvp_value_rows(enum kvp_scheme scheme)
{
	return scheme == KVP_SCHEME_ROTATED ? 2 : scheme == KVP_SCHEME_RANGED ? 1 : 0;
}

/* One side's f16, [dim] each. NULL stands for offset 0 or scale 1. */
struct kvp_scale_rows {
	const uint16_t *offsets;
	const uint16_t *scales;
};

KVP_ANYWHERE struct kvp_scale_rows kvp_key_scales(const struct kvp_scales *scales,
						  const struct kvp_layout *layout)
{
	const struct kvp_scale_rows rows = { scales->halves, scales->halves + layout->key_dim };

	return rows;
}

KVP_ANYWHERE struct kvp_scale_rows kvp_value_scales(const struct kvp_scales *scales,
						    const struct kvp_layout *layout,
						    enum kvp_scheme scheme)
{
	const uint16_t *first = scales->halves + 2 * layout->key_dim;
	const struct kvp_scale_rows rows = {
		kvp_value_rows(scheme) > 1 ? first + layout->value_dim : NULL,
		kvp_value_rows(scheme) > 0 ? first : NULL,
	};

	return rows;
}

/* The header included. */
size_t kvp_scales_bytes(const struct kvp_layout *layout, enum kvp_scheme scheme);

/*
 * Fits scales to tokens, which are [nr_tokens][dim]. Tokens that are not finite
 * are left out and, under ROTATED, so are those far larger than the rest.
 *
 * ROTATED centres the channels. It balances key channels against
 * @query_power, the mean square of each channel of the queries, or takes those
 * as equal if it is NULL or useless. On average a key then has unit variance
 * in each rotated channel.
 */
void kvp_scales_fit(struct kvp_scales *scales, const struct kvp_layout *layout,
		    enum kvp_scheme scheme, const float *keys, const float *values,
		    uint32_t nr_tokens, const float *query_power);

/* The four as floats, [dim] each. What a scheme lacks reads as offset 0 and scale 1. */
struct kvp_channels {
	float key_offset[KVP_LAYOUT_MAX_DIM];
	float key_scale[KVP_LAYOUT_MAX_DIM];
	float value_offset[KVP_LAYOUT_MAX_DIM];
	float value_scale[KVP_LAYOUT_MAX_DIM];
};

void kvp_scales_read(const struct kvp_scales *scales, const struct kvp_layout *layout,
		     enum kvp_scheme scheme, struct kvp_channels *out);

/* The same with a kernel's conversion. Each array is filled up to a multiple of 16. */
void kvp_scales_widen(const struct kvp_scales *scales, const struct kvp_layout *layout,
		      enum kvp_scheme scheme, kvp_convert_fn *convert, struct kvp_channels *out);

struct kvp_coded_page {
	void *data;
	const struct kvp_scales *scales; /* NULL unless it is quantized */
	uint8_t format;
};

/*
 * Sums of squares over one token's channels: of what it was, and of what a move
 * changed, which may be an estimate. An error that is not finite means that the
 * format cannot hold the token. A side that was copied has 0 for both.
 */
struct kvp_coding_error {
	float key_energy;
	float key_error;
	float value_energy;
	float value_error;
};

/*
 * Tokens of one page on their way into another, which started as zeros. Keys or
 * values that have the same code, scheme and scales in both are copied bit for bit.
 */
struct kvp_move {
	struct kvp_coded_page from;
	struct kvp_coded_page to;
	uint32_t nr_tokens;
	uint8_t from_slots[KVP_LAYOUT_MAX_TOKENS];
	uint8_t to_slots[KVP_LAYOUT_MAX_TOKENS];
	struct kvp_coding_error *errors; /* optional output [page_tokens], by slot in @to */
};

struct kvp_kernel;

void kvp_page_move(const struct kvp_kernel *kernel, const struct kvp_layout *layout,
		   const struct kvp_move *move);

#endif
