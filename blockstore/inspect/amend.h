/*
 * amend.h - change an image that is open for writing. Each call is durable when it returns.
 *
 * One that is cut short loses no other block and revives none, and can be run again.
 */
#ifndef KVP_BLOCKSTORE_INSPECT_AMEND_H
#define KVP_BLOCKSTORE_INSPECT_AMEND_H

#include "blockstore/inspect/survey.h"

/* Drops what a survey of it found damaged, and restores roots and states from their twins. */
int kvp_amend_repair(const struct kvp_survey *survey);

/* Ends a namespace's blocks. Their bytes stay until their regions are used again. */
int kvp_amend_purge_space(struct kvp_image *image, const struct kvp_space_id *space);

/* Cuts off every region. The size limit stays, unless it is rootless. */
int kvp_amend_purge(struct kvp_image *image);

#endif
