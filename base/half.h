/* half.h - portable conversions between float and the 16-bit types, rounding to nearest even. */
#ifndef KVP_BASE_HALF_H
#define KVP_BASE_HALF_H

#include <stdint.h>
#include <string.h>

static inline uint32_t kvp_float_bits(float value)
{
	uint32_t bits;

	memcpy(&bits, &value, sizeof(bits));
	return bits;
}

static inline float kvp_float_from_bits(uint32_t bits)
{
	float value;

	memcpy(&value, &bits, sizeof(value));
	return value;
}

static inline float kvp_bf16_to_float(uint16_t half)
{
	return kvp_float_from_bits((uint32_t)half << 16);
}

static inline uint16_t kvp_float_to_bf16(float value)
{
	uint32_t bits = kvp_float_bits(value);

	if ((bits & 0x7fffffff) > 0x7f800000)
		return (uint16_t)(bits >> 16 | 0x40);
	return (uint16_t)((bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

static inline float kvp_f16_to_float(uint16_t half)
{
	uint32_t sign = (uint32_t)(half & 0x8000) << 16;
	uint32_t magnitude = half & 0x7fff;

	if (magnitude >= 0x7c00)
		return kvp_float_from_bits(sign | 0x7f800000 | magnitude << 13);
	if (magnitude < 0x400)
		return kvp_float_from_bits(sign | kvp_float_bits((float)magnitude * 0x1p-24f));
	return kvp_float_from_bits(sign | ((magnitude << 13) + ((127 - 15) << 23)));
}

static inline uint16_t kvp_float_to_f16(float value)
{
	uint32_t sign = kvp_float_bits(value) >> 16 & 0x8000;
	uint32_t magnitude = kvp_float_bits(value) & 0x7fffffff;

	if (magnitude > 0x7f800000)
		return (uint16_t)(sign | 0x7e00);
	if (magnitude >= kvp_float_bits(65520.0f))
		return (uint16_t)(sign | 0x7c00);
	/* Floats near 0.5 are spaced like f16 subnormals, so the addition does the rounding. */
	if (magnitude < kvp_float_bits(0x1p-14f))
		return (uint16_t)(sign | (kvp_float_bits(kvp_float_from_bits(magnitude) + 0.5f) -
					  kvp_float_bits(0.5f)));
	magnitude += 0xfff + (magnitude >> 13 & 1);
	return (uint16_t)(sign | (magnitude - ((127 - 15) << 23)) >> 13);
}

#endif
