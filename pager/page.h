/*
 * page.h - descriptors: where one page's bytes are, for all tables that share it.
 *
 * Invariants:
 *  P1. A page has a frame only while a table or an idle block maps it, or swap is dealing with it.
 *  P2. A page that holds tokens has a frame, a slot or both.
 *  P3. Only a page that one sequence has to itself is written to, and never during its I/O.
 *      So no completion can be late: it finds the frame as it left it.
 */
#ifndef KVP_PAGER_PAGE_H
#define KVP_PAGER_PAGE_H

#include "pager/pager.h"

/* Packed into three words: with most pages on disk, descriptors are what fills RAM. */
struct kvp_page {
	struct kvp_frame *frame;
	union {
		uint64_t checksum; /* of the slot's bytes */
		struct kvp_frame *host_frame;
	};
	uint64_t slot : 37; /* its first unit in the swap file */
	uint64_t is_archived : 1; /* an archive has it, and the hot table has let go */
	uint64_t has_slot : 1;
	uint64_t in_host : 1; /* its slot is a frame of the host tier instead */
	uint64_t refs : 24; /* table entries and blocks; 0 while its last I/O ends */
};

#define KVP_MAX_SWAP_UNITS (UINT64_C(1) << 37)

/* A page with one reference and no bytes yet. Its frame size and descriptor are admitted. */
struct kvp_page *kvp_page_create(struct kvp_pager *pager, const struct kvp_class *class,
				 bool is_archived);

/* The caller's entry must be unmapped. */
void kvp_page_put(struct kvp_pager *pager, const struct kvp_class *class, struct kvp_page *page);

void kvp_page_release_slot(struct kvp_pager *pager, struct kvp_page *page, uint32_t frame_bytes);

/* Gives the page a frame that has just been taken, as DIRTY or READING. Map it next. */
void kvp_page_attach(struct kvp_pager *pager, struct kvp_page *page, struct kvp_frame *frame,
		     enum kvp_frame_state state);

/* Makes the frame, which is CLEAN, DIRTY or has just failed to be written, the only copy. */
void kvp_frame_dirty(struct kvp_pager *pager, struct kvp_frame *frame);

/* The same if it is CLEAN and B4 allows. Returns whether it did. */
bool kvp_frame_try_dirty(struct kvp_pager *pager, struct kvp_frame *frame);

void kvp_frame_set_state(struct kvp_pager *pager, struct kvp_frame *frame,
			 enum kvp_frame_state state);

/* One more or one less of its maps keeps it. */
static inline void kvp_frame_count_keep(struct kvp_pager *pager, struct kvp_frame *frame, int delta)
{
	frame->keeps += delta;
	if (frame->keeps == (delta > 0))
		pager->kept_bytes += (int64_t)delta * kvp_frame_bytes(frame);
}

/* Restores P1 after a frame's maps or state changed. It may be freed. */
void kvp_frame_settle(struct kvp_pager *pager, struct kvp_frame *frame);

#endif
