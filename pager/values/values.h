/* values.h - what the rest of the pager needs of the block interface. It may be unused. */
#ifndef KVP_PAGER_VALUES_VALUES_H
#define KVP_PAGER_VALUES_VALUES_H

#include "pager/cache/cache.h"

/* Uncharges some memory that evicted values have left free. Returns whether it did. */
bool kvp_values_trim(struct kvp_pager *pager);

/* What evicted values have left free. */
uint64_t kvp_values_free_bytes(const struct kvp_pager *pager);

/* Whether only values are idle, and those in use keep any of their memory from being trimmed. */
bool kvp_values_are_held(const struct kvp_pager *pager);

/*
 * If values in use keep it from being trimmed, sleeps while they are let go: for a write
 * or, if @may_wait, for a batch too. Returns whether it slept.
 */
bool kvp_values_await(struct kvp_pager *pager, bool may_wait);

/* Whether they have memory of the top tier, which they give up before any page has to move. */
bool kvp_values_can_yield(const struct kvp_pager *pager);

/* Sleeps until the batches that were submitted so far have made their requests to the store. */
void kvp_values_drain(struct kvp_pager *pager);

/* The first write behind that has failed since the last call, with its message. */
int kvp_values_take_failure(struct kvp_pager *pager);

/* For closing: waits for the batches, frees the queues and ends the threads. May sleep. */
void kvp_values_stop(struct kvp_pager *pager);

/* After that, once no value is left. */
void kvp_values_destroy(struct kvp_pager *pager);

#endif
