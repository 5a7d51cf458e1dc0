/* swap_space.h - size the swap file. */
#ifndef KVP_PAGER_SWAP_SPACE_H
#define KVP_PAGER_SWAP_SPACE_H

#include "pager/page.h"

/* Of slots beyond the pages' own: a page may have to go out before another can come in. */
uint64_t kvp_spare_slot_bytes(const struct kvp_pager *pager);

bool kvp_any_slot_in_use(const struct kvp_pager *pager);

/* The most that the lower tiers could hold. */
uint64_t kvp_spill_limit(const struct kvp_pager *pager);

/* Takes up to @nr_slots adjacent slots in the file. Returns how many. */
uint32_t kvp_swap_space_take(struct kvp_pager *pager, uint32_t frame_bytes, uint32_t nr_slots,
			     uint64_t *first_unit);

/* -ENOSPC if the file may not grow to hold @needed_bytes of pages. */
int kvp_swap_space_check(const struct kvp_pager *pager, uint64_t needed_bytes);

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

/* Frees some slots of pinned pages, which B2 counts in RAM alone. Returns whether it did. */
bool kvp_swap_space_take_back(struct kvp_pager *pager);

/* Whether the smallest page might still be written: to the file, and to any tier. */
bool kvp_disk_has_holes(const struct kvp_pager *pager);
bool kvp_swap_space_has_holes(const struct kvp_pager *pager);

/* The tier that has the page's slot cannot give every page one, and has few left. */
bool kvp_slot_is_scarce(const struct kvp_pager *pager, const struct kvp_page *page);

#endif
