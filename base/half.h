/* half.h - portable conversions between float and the 16-bit types, rounding to nearest even. */
#ifndef KVP_BASE_HALF_H
#define KVP_BASE_HALF_H

#include <stdint.h>
#include <string.h>

#include "base/anywhere.h"

KVP_ANYWHERE uint32_t kvp_float_bits(float value)
{
	uint32_t bits;

	memcpy(&bits, &value, sizeof(bits));
	return bits;
}

KVP_ANYWHERE float kvp_float_from_bits(uint32_t bits)
{
	float value;

	memcpy(&value, &bits, sizeof(value));
	return value;
}

KVP_ANYWHERE float kvp_bf16_to_float(uint16_t half)
{
	return kvp_float_from_bits((uint32_t)half << 16);
}

KVP_ANYWHERE uint16_t kvp_float_to_bf16(float value)
{
	uint32_t bits = kvp_float_bits(value);

	if ((bits & 0x7fffffff) > 0x7f800000)
		return (uint16_t)(bits >> 16 | 0x40);
	return (uint16_t)((bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

/* Both f16 conversions work out every case and then choose, so that loops vectorize. */
KVP_ANYWHERE uint32_t kvp_choose(int condition, uint32_t if_true, uint32_t if_false)
{
	uint32_t mask = -(uint32_t)condition;

	return (if_true & mask) | (if_false & ~mask);
}

KVP_ANYWHERE float kvp_f16_to_float(uint16_t half)
{
	uint32_t sign = (uint32_t)(half & 0x8000) << 16;
	int32_t magnitude = half & 0x7fff;
	uint32_t subnormal = kvp_float_bits((float)magnitude * 0x1p-24f);
	uint32_t normal = (magnitude << 13) + ((127 - 15) << 23);
	uint32_t not_finite = kvp_choose(magnitude >= 0x7c00, 0x7f800000, 0);

	return kvp_float_from_bits(sign | not_finite |
				   kvp_choose(magnitude < 0x400, subnormal, normal));
}

KVP_ANYWHERE uint16_t kvp_float_to_f16(float value)
{
	uint32_t sign = kvp_float_bits(value) >> 16 & 0x8000;
	uint32_t magnitude = kvp_float_bits(value) & 0x7fffffff;
	/* Floats near 0.5 are spaced like f16 subnormals, so the addition does the rounding. */
	uint32_t subnormal =
		kvp_float_bits(kvp_float_from_bits(magnitude) + 0.5f) - kvp_float_bits(0.5f);
	uint32_t normal = (magnitude + 0xfff + (magnitude >> 13 & 1) - ((127 - 15) << 23)) >> 13;
	uint32_t half = kvp_choose(magnitude < kvp_float_bits(0x1p-14f), subnormal, normal);

	half = kvp_choose(magnitude >= kvp_float_bits(65520.0f), 0x7c00, half);
	return (uint16_t)(sign | kvp_choose(magnitude > 0x7f800000, 0x7e00, half));
}

#endif
