/* pages.h - anonymous memory that direct I/O and devices can use. */
#ifndef KVP_BASE_PAGES_H
#define KVP_BASE_PAGES_H

#include <stddef.h>

/* In huge pages, if it is as large as one. NULL, with errno, on failure. munmap() frees it. */
void *kvp_pages_map(size_t len_bytes);

#endif
