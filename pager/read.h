/* read.h - copy tokens out by position, once the arguments are checked. These may sleep. */
#ifndef KVP_PAGER_READ_H
#define KVP_PAGER_READ_H

#include "pager/seq.h"

struct kvp_reading {
	uint32_t first;
	uint32_t nr_tokens; /* above 0 */
	struct kvp_rows keys; /* either may have no data */
	struct kvp_rows values;
	struct kvp_order *order; /* optional, for tables in order: the work goes by it */
};

static inline bool kvp_reading_is_for_host(const struct kvp_reading *reading)
{
	return (reading->keys.data && !reading->keys.on_device) ||
	       (reading->values.data && !reading->values.on_device);
}

/* kvp_seq_read(), in the sequence's turn. */
int kvp_read_layer(struct kvp_seq *seq, const struct kvp_layer *layer, uint32_t first,
		   uint32_t nr_tokens, const struct kvp_tensor *keys,
		   const struct kvp_tensor *values);

/* From tables whose tokens have never moved, */
int kvp_read_in_order(struct kvp_table *tables, uint32_t nr_tables, const struct kvp_layout *layout,
		      const struct kvp_reading *reading);

/* and from a layer's tables with them. */
int kvp_read_kept(struct kvp_seq *seq, const struct kvp_layer *layer,
		  const struct kvp_reading *reading);

#endif
