/* codec.h - one token's key or value, to and from a side of any format. */
#ifndef KVP_KERNELS_CODEC_H
#define KVP_KERNELS_CODEC_H

#include "kernels/coding.h"
#include "kernels/side.h"

struct kvp_codec {
	const struct kvp_layout *layout;
	const struct kvp_sides *sides;
	const struct kvp_channels *channels; /* unused by a side that is not quantized */
	const struct kvp_coding_ops *ops;
};

void kvp_key_decode(const struct kvp_codec *codec, uint32_t slot, float *key);
void kvp_value_decode(const struct kvp_codec *codec, uint32_t slot, float *value);

/* Any input is safe. Where a step cannot hold the token, it decodes as not finite. */
void kvp_key_encode(const struct kvp_codec *codec, uint32_t slot, const float *key);
void kvp_value_encode(const struct kvp_codec *codec, uint32_t slot, const float *value);

#endif
