/*
 * reclaim.h - choose which pages give up their frames.
 *
 * Exact attention reads every page of a running sequence on every step, and
 * under such a cyclic scan LRU would evict each page just before its next use.
 * So recency only orders sequences. A faulted page is kept only in room that is
 * free or that an idle sequence gives up, and otherwise passes through the
 * window. Whatever part of the running sequences is resident then stays so.
 */
#ifndef KVP_PAGER_RECLAIM_H
#define KVP_PAGER_RECLAIM_H

#include "pager/seq.h"

/* In the order in which they are taken, after the cache's idle blocks, carriers and archives. */
enum kvp_reclaim_level {
	KVP_RECLAIM_IDLE, /* all pages of idle sequences */
	KVP_RECLAIM_BEHIND, /* pages that a sliding window has left */
	KVP_RECLAIM_BULK, /* full pages */
	KVP_RECLAIM_TAILS, /* last pages, which every step would read and write again */
	KVP_RECLAIM_WINDOWS, /* pages read ahead */
};

/*
 * Unmaps entries, no deeper than @deepest, until frames of @target_bytes are
 * free or on their way out. Never sleeps. Returns whether it unmapped any.
 */
bool kvp_reclaim(struct kvp_pager *pager, uint64_t target_bytes, enum kvp_reclaim_level deepest);

/* The same for the background, which takes no worse page because a better one is in use now. */
bool kvp_reclaim_patiently(struct kvp_pager *pager, uint64_t target_bytes);

/* Unmaps that much of one sequence, from its hand on, except what is claimed. The same result. */
bool kvp_reclaim_seq(struct kvp_seq *seq, uint64_t target_bytes);

/* Whether one more frame may be kept. Takes the room from idle sequences if need be. */
bool kvp_reclaim_make_way(struct kvp_pager *pager, uint32_t frame_bytes);

/* The sequence starts a forward pass. */
void kvp_reclaim_note_run(struct kvp_seq *seq);

/* The sequence is in use now, or is idle from now on. */
void kvp_reclaim_note_use(struct kvp_seq *seq);
void kvp_reclaim_note_idle(struct kvp_seq *seq);

#endif
