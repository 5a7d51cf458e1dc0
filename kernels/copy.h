/* copy.h - one piece of a gather or scatter. */
#ifndef KVP_KERNELS_COPY_H
#define KVP_KERNELS_COPY_H

#include <stddef.h>

/* Of any length and alignment, though multiples of 16 are fastest. */
struct kvp_copy {
	void *to;
	const void *from; /* NULL: zeros */
	size_t len_bytes;
};

#endif
