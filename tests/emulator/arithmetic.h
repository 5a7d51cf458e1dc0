/* arithmetic.h - the kernels' arithmetic that NVIDIA's headers do not give the host. */
#ifndef KVP_TESTS_EMULATOR_ARITHMETIC_H
#define KVP_TESTS_EMULATOR_ARITHMETIC_H

#include <math.h>
#include <stdint.h>

namespace emu
{

/* Keeps a result from being fused with the next operation. */
template <typename T> static inline T rounded(T value)
{
#ifdef __x86_64__
	asm("" : "+x"(value));
#else
	asm("" : "+m"(value));
#endif
	return value;
}

} // namespace emu

#define __ffs(x) __builtin_ffs(x)
#define __fmul_rn(a, b) emu::rounded((float)(a) * (float)(b))

static inline int __clz(uint32_t bits)
{
	return bits ? __builtin_clz(bits) : 32;
}

static inline uint32_t __funnelshift_r(uint32_t low, uint32_t high, uint32_t shift)
{
	return ((uint64_t)high << 32 | low) >> (shift & 31);
}

#endif
