/* append.h - append for the pager's own steps. */
#ifndef KVP_PAGER_APPEND_H
#define KVP_PAGER_APPEND_H

#include "pager/seq.h"

/*
 * kvp_append() for an item that is known to fit its step, in the sequence's turn. May sleep.
 * Its work goes by @order, unless that is NULL.
 */
int kvp_append_in_turn(uint32_t layer, const struct kvp_append_item *item, struct kvp_order *order);

#endif
