/*
 * build.h - have a device make new pages in batches, and judge them later.
 *
 * Only the errors of its moves show whether a quantized page is sound. Until they have come
 * by mail it is a shadow page: an ordinary entry of its table, whose slots are all holes,
 * while its tokens stay in use where they were. Reclaim, compaction and truncation thus
 * need not know of it. A page that is not quantized takes its tokens over at once.
 *
 * Invariants:
 *  S1. Every shadow page is named by a letter in its sequence's builds.
 *  S2. No token is evicted from a table that has shadow pages, and it is not forked.
 *  S3. Shadow pages take nothing from the reserve, which is for those that free their sources.
 */
#ifndef KVP_PAGER_BUILD_H
#define KVP_PAGER_BUILD_H

#include "pager/recode.h"

/*
 * As kvp_recode(), for up to KVP_MAX_GATHERINGS pages. It waits for the device only to free
 * memory, for pages whose sources do not fit the window, or, unless the recoder lags, when the
 * sequence's shadow pages have grown as large as the reserve.
 */
int kvp_build(struct kvp_recoder *recoder, const struct kvp_new_page *pages, uint32_t nr_pages);

/*
 * Needs the lock and the turn, between steps, and may sleep. Of the shadow pages whose errors
 * have arrived, installs the sound ones and builds the others again. With @waits, leaves none.
 */
int kvp_builds_finish(struct kvp_seq *seq, bool waits);

static inline bool kvp_builds_pending(const struct kvp_seq *seq)
{
	return kvp_seq_mail(seq) && !kvp_list_empty(&kvp_seq_mail(seq)->builds);
}

#endif
