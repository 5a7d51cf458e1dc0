/* pin.h - keep a sequence in RAM, or a layer at fixed addresses. */
#ifndef KVP_PAGER_PIN_H
#define KVP_PAGER_PIN_H

#include "pager/seq.h"

/* Brings the sequence's part of pager->pinned_bytes up to date. Any increase is admitted. */
void kvp_pin_recount(struct kvp_seq *seq);

void kvp_pin_unmap_all(struct kvp_seq *seq);

#endif
