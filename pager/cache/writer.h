/*
 * writer.h - the thread that writes published blocks to their backing.
 *
 * It takes them in carriers, which are ordinary sequences to reclaim. So publishing
 * never waits for the backing, and a block stays whole until it is written, in whatever
 * tier its pages are by then.
 */
#ifndef KVP_PAGER_CACHE_WRITER_H
#define KVP_PAGER_CACHE_WRITER_H

#include "pager/cache/lineage.h"

/*
 * Offers the backing links [@first, @end) of @lineage, and writes those that it lacks and
 * that @carrier uses. Takes @carrier, which may be NULL, over even if it fails. The caller
 * holds the backing. If that turns out to be in a new era, a job with a carrier also offers it
 * what memory has of the links before. May sleep.
 */
int kvp_writer_submit(const struct kvp_lineage *lineage, uint32_t first, uint32_t end,
		      enum kvp_hint hint, struct kvp_seq *carrier);

/*
 * Sleeps for memory that writes behind hold. Once the backing's patience has passed since
 * *@since_ns, which is 0 at first, it takes their blocks back unwritten.
 */
void kvp_writer_await_memory(struct kvp_pager *pager, uint64_t *since_ns);

/* Sleeps until the backing has finished the puts of all that was submitted so far. */
void kvp_writer_drain(struct kvp_pager *pager);

/* The first reason why a block was not written, since the last call; else 0. */
int kvp_writer_take_failure(struct kvp_pager *pager);

/* Once the backing is closed. May sleep. */
void kvp_writer_stop(struct kvp_pager *pager);

#endif
