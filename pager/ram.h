/*
 * ram.h - the RAM budget of a pager that has a device.
 *
 * The budget of budget.h is then the device's. Metadata counts against both, since
 * the device has a copy of the tables, which is smaller. RAM also holds the
 * allowances for transfers and policies, and the host tier gets what is left.
 */
#ifndef KVP_PAGER_RAM_H
#define KVP_PAGER_RAM_H

#include "pager/pager.h"

/* Fits pager->plan to the RAM, and redoes the host tier's own part. */
void kvp_ram_plan(struct kvp_pager *pager);

uint64_t kvp_ram_resident(const struct kvp_pager *pager);
/* Whether the budget has @len_bytes that are neither in use nor allowed for. */
bool kvp_ram_fits(const struct kvp_pager *pager, uint64_t len_bytes);
/* Gives arenas back until it has. Never sleeps. Returns whether it has. */
bool kvp_ram_free_up(struct kvp_pager *pager, uint64_t len_bytes);

/* What is left beside the host tier's pages once @len_bytes more are in use, if not negative. */
int64_t kvp_ram_spare(const struct kvp_pager *pager, uint64_t len_bytes);

/* What the host tier may store once @metadata_bytes more are in use. 0 without a device. */
uint64_t kvp_host_capacity(const struct kvp_pager *pager, uint64_t metadata_bytes);
/* What it can take in now. 0 without a device. */
uint64_t kvp_host_room(const struct kvp_pager *pager);
/* Pages come up from disk to stay below the first. Idle ones go down above the second. */
uint64_t kvp_host_promotion_mark(const struct kvp_pager *pager);
uint64_t kvp_host_demotion_mark(const struct kvp_pager *pager);

/* Makes room for more metadata, or says why there is none. Returns 1 if it slept: look again. */
int kvp_ram_admit(struct kvp_pager *pager, uint64_t metadata_bytes);

/* Whether the budget holds all but the pages. */
int kvp_ram_check_fixed(const struct kvp_pager *pager);

/* May sleep. If it fails, the old budget stays. */
int kvp_ram_set_budget(struct kvp_pager *pager, uint64_t ram_bytes);

#endif
