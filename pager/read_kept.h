/* read_kept.h - read back what a lossy policy has kept. */
#ifndef KVP_PAGER_READ_KEPT_H
#define KVP_PAGER_READ_KEPT_H

#include "pager/seq.h"

/* kvp_seq_read() for tables with ledgers, once its arguments are checked. May sleep. */
int kvp_read_kept(struct kvp_seq *seq, const struct kvp_layer *layer, uint32_t first,
		  uint32_t nr_tokens, struct kvp_rows keys, struct kvp_rows values);

#endif
