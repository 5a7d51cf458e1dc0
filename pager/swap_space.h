/* swap_space.h - size the swap file. */
#ifndef KVP_PAGER_SWAP_SPACE_H
#define KVP_PAGER_SWAP_SPACE_H

#include "pager/pager.h"

/*
 * Grows the file to hold @wanted_bytes of pages if it can, and @needed_bytes
 * or else fails. Returns 0 if nothing is left to do, and 1 if it slept: the
 * caller then works its figures out afresh and calls again.
 */
int kvp_swap_space_grow(struct kvp_pager *pager, uint64_t needed_bytes, uint64_t wanted_bytes);

/* The file cannot give every page a slot, and has few left. */
bool kvp_swap_space_scarce(const struct kvp_pager *pager);

#endif
