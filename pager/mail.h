/*
 * mail.h - hear from a device without waiting for it.
 *
 * A letter is a block of DMA memory that queued work fills in. It lies in one of its
 * sequence's queues until a later call finds its fence reached, and reads it.
 *
 * Invariants:
 *  M1. A queue's letters are read in the order in which they were posted.
 *  M2. No letter is trusted with a slot or an entry: those may have moved. It names tokens
 *      by their positions, and is right only about those below its length.
 *  M3. Reading news may take scratch, so nobody who holds any does that.
 *
 * These need the lock and the sequence's turn. All but kvp_mail_truncate() may sleep.
 */
#ifndef KVP_PAGER_MAIL_H
#define KVP_PAGER_MAIL_H

#include "base/list.h"

struct kvp_pager;
struct kvp_seq;

struct kvp_letter {
	struct kvp_list link;
	struct kvp_seq *seq;
	/* Of news. Called without the lock; what it cannot do, it leaves undone. */
	void (*read)(struct kvp_letter *letter);
	uint64_t fence;
	uint32_t length; /* the least to which the sequence has been truncated since */
};

struct kvp_mail {
	struct kvp_list news; /* for scores and scales; it can be read at any time */
	struct kvp_list builds; /* see build.h */
	uint64_t shadow_bytes; /* of their pages */
	uint8_t next_round; /* of a compression that is waiting for mail */
};

/* The eighths of the allowance up to which a letter is accepted: the least missed go first. */
enum kvp_urgency {
	KVP_URGENCY_LESSON = 4,
	KVP_URGENCY_OVERDUE_LESSON = 5,
	KVP_URGENCY_TOKENS = 6,
	KVP_URGENCY_BUILD = 7,
};

void kvp_mail_init(struct kvp_mail *mail);

/* A block that starts with a letter, or NULL if there is no room for it. */
void *kvp_letter_create(struct kvp_seq *seq, uint64_t len_bytes, enum kvp_urgency urgency);
/* The same, but it makes room by reading what has arrived, for any sequence. See M3. */
void *kvp_letter_create_or_collect(struct kvp_seq *seq, uint64_t len_bytes,
				   enum kvp_urgency urgency);

/* Once the work that fills it is queued, up to @fence. With @err, it is thrown away instead. */
void kvp_letter_post(struct kvp_letter *letter, struct kvp_list *queue, uint64_t fence, int err);

/* Moves the letters that have arrived to the empty list @out. With @waits, that is all. */
int kvp_mail_take(struct kvp_pager *pager, struct kvp_list *queue, bool waits,
		  struct kvp_list *out);
/* Frees letters that were taken. */
void kvp_mail_free(struct kvp_pager *pager, struct kvp_list *letters);

/* These three do nothing without a device. Reads the news, */
int kvp_mail_read(struct kvp_seq *seq, bool waits);
/* and, between steps, also finishes the builds. */
int kvp_mail_catch_up(struct kvp_seq *seq, bool waits);
/* At a length of 0, it drops every letter. */
void kvp_mail_truncate(struct kvp_seq *seq, uint32_t nr_tokens);

/* Which sequences to catch up with. */
enum kvp_collection {
	KVP_COLLECT_ARRIVED, /* those whose mail has, without a wait */
	KVP_COLLECT_BUILDS, /* those that have shadow pages */
	KVP_COLLECT_ALL,
};

/* Needs no turn, and passes over the sequences that are in a call. Returns whether it found one. */
bool kvp_mail_collect(struct kvp_pager *pager, enum kvp_collection which);

/* Needs no turn. After plan.dma_bytes was lowered, gives back what it can of the heap. */
void kvp_mail_shrink(struct kvp_pager *pager);

#endif
