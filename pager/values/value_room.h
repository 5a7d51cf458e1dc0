/* value_room.h - get the heap its share of the budget, and make room in it. */
#ifndef KVP_PAGER_VALUES_VALUE_ROOM_H
#define KVP_PAGER_VALUES_VALUE_ROOM_H

#include "pager/values/blocks.h"

/* Whether the heap could have @len_bytes, by growing into what is spare or idle. */
bool kvp_values_could_reach(const struct kvp_pager *pager, uint64_t len_bytes);

/* Grows, squeezes or evicts, once. Returns whether it could. May sleep. */
bool kvp_values_make_room(struct kvp_pager *pager);

/* Wakes whoever waits for that. */
void kvp_values_note_unpinned(struct kvp_values *values, uint64_t len_bytes);

/* A pinned record, or NULL. May evict, and sleep. */
struct kvp_record *kvp_values_borrow(struct kvp_pager *pager, uint32_t len_bytes);
void kvp_values_repay(struct kvp_pager *pager, struct kvp_record *record, uint32_t len_bytes);

#endif
