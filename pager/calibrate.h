/*
 * calibrate.h - fit the scales of quantized pages to a table's own tokens.
 *
 * Called with the sequence's turn and its scratch, and without the lock.
 */
#ifndef KVP_PAGER_CALIBRATE_H
#define KVP_PAGER_CALIBRATE_H

#include "pager/gather.h"

/* Gives the ledger rotated scales, unless it has recent ones.  */
int kvp_calibrate_stream(struct kvp_table *table, const struct kvp_staging *staging);

/* The same by mail: if new scales are due, it sends for a sample, which will bring them. */
int kvp_calibrate_by_mail(struct kvp_table *table);

/* Scales of a ranged @scheme that span the picks. The caller gets one reference. */
int kvp_calibrate_ranges(struct kvp_table *table, const struct kvp_staging *staging,
			 enum kvp_scheme scheme, const uint64_t *picks, uint32_t nr_picks,
			 struct kvp_scales **out);

/* The same for each page's worth of up to staging->nr_rows picks. An error may leave some. */
int kvp_calibrate_pages(struct kvp_table *table, const struct kvp_staging *staging,
			enum kvp_scheme scheme, const uint64_t *picks, uint32_t nr_picks,
			struct kvp_scales **out);

#endif
