/*
 * demote.h - move pages from the host tier to disk.
 *
 * Running sequences scan their pages in a cycle, so trading one of those for
 * another gains nothing. A frame makes way only when it has not been read since
 * the idle horizon, or when RAM is needed for something else. Pages that find the
 * tier full of pages in use go past it. Nothing here sleeps.
 */
#ifndef KVP_PAGER_DEMOTE_H
#define KVP_PAGER_DEMOTE_H

#include "pager/pager.h"

/* Starts what the watermarks call for. */
void kvp_demotions_start(struct kvp_pager *pager);

/* Starts on any pages, the least recently read first, as far as requests and slots allow. */
void kvp_demote_down_to(struct kvp_pager *pager, uint64_t stored_bytes);

#endif
