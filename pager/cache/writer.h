/*
 * writer.h - the thread that writes published blocks to the store.
 *
 * It takes them in carriers, which are ordinary sequences to reclaim. So publishing
 * never waits for the disk, and a block stays whole until it is written, in whatever
 * tier its pages are by then.
 */
#ifndef KVP_PAGER_CACHE_WRITER_H
#define KVP_PAGER_CACHE_WRITER_H

#include "pager/seq.h"

/*
 * Takes @carrier over, even if it fails, and writes the blocks that it uses. The caller
 * holds the store. May sleep.
 */
int kvp_writer_submit(struct kvp_seq *carrier);

/* Sleeps until the store has finished the puts of all that was submitted so far. */
void kvp_writer_drain(struct kvp_pager *pager);

/* The first reason why a block was not written, since the last call; else 0. */
int kvp_writer_take_failure(struct kvp_pager *pager);

/* Once the store is closed. May sleep. */
void kvp_writer_stop(struct kvp_pager *pager);

#endif
