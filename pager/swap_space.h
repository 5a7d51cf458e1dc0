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

/*
 * For stuck writeback. Pages of different sizes can leave the file with room
 * but no hole, so it grows by the laundry if it can. Sleeps. 0: look again.
 */
int kvp_swap_space_unstick(struct kvp_pager *pager);

/* Frees some slots of pinned pages, which B2 counts as being in RAM alone. Returns whether it did.
 */
bool kvp_swap_space_take_back(struct kvp_pager *pager);

/* Whether the smallest page might still be written. */
bool kvp_swap_space_has_holes(const struct kvp_pager *pager);

/* The file cannot give every page a slot, and has few left. */
bool kvp_swap_space_scarce(const struct kvp_pager *pager);

#endif
