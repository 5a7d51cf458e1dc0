/* kernel.c - pick the attention kernel for this CPU. */
#include "kernels/kernel.h"

#include <errno.h>
#include <string.h>

#include "base/error.h"

#ifdef __x86_64__
#include <cpuid.h>
#endif

static const struct kvp_kernel *avx2_if_usable(void)
{
#ifdef __x86_64__
	unsigned int eax, ebx, ecx, edx;

	if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
	    __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C))
		return &kvp_kernel_avx2;
#endif
	return NULL;
}

int kvp_kernel_find(const char *name, const struct kvp_kernel **out)
{
	const struct kvp_kernel *avx2 = avx2_if_usable();

	if (!name || !strcmp(name, "auto")) {
		*out = avx2 ? avx2 : &kvp_kernel_scalar;
	} else if (!strcmp(name, "scalar")) {
		*out = &kvp_kernel_scalar;
	} else if (!strcmp(name, "avx2")) {
		if (!avx2)
			return kvp_fail(-ENOTSUP,
					"the avx2 kernel needs a CPU with AVX2, FMA and F16C");
		*out = avx2;
	} else {
		return kvp_fail(-EINVAL, "unknown kernel \"%.64s\"; choose auto, scalar or avx2",
				name);
	}
	return 0;
}
