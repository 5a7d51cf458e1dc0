/*
 * attend_report.h - pass on the weights of a round's units whose slots are not their positions.
 *
 * They go to the caller's masses and to the policy. A device leaves them in letters, if the
 * policy learns by mail, or else in a loan, and the call then waits for them.
 */
#ifndef KVP_PAGER_ATTEND_REPORT_H
#define KVP_PAGER_ATTEND_REPORT_H

#include "pager/attend.h"
#include "pager/policy/lesson.h"
#include "pager/scan.h"

/* One head's part of an item's page_mass or token_mass. */
struct kvp_mass {
	float *given; /* NULL if it was not asked for */
	float *sums; /* the same, or a copy of it if that is on a device */
	size_t len_bytes;
};

struct kvp_watched {
	struct kvp_attn_unit *unit; /* until it is finished */
	const int *err; /* the unit's, from then on */
	bool keeps_weights;
	bool by_mail;
	struct kvp_lesson lesson;
	struct kvp_mass masses[2]; /* by page and by token */
	struct kvp_lesson_letter *letter;
	char *rows; /* its room for them in the loan */
};

struct kvp_report {
	const struct kvp_batch *batch;
	void *loan;
	uint32_t nr_watched;
	struct kvp_watched watched[KVP_SCAN_MAX_RANGES];
};

/* These need the lock. Preparing and ending may sleep. */
void kvp_report_start(struct kvp_report *report, const struct kvp_batch *batch);
void kvp_report_watch(struct kvp_report *report, const struct kvp_attend_item *item,
		      struct kvp_table *table, struct kvp_attn_unit *unit, const int *err);

/* Before the units get their state. Finds room for the weights, or has a unit keep none. */
int kvp_report_prepare(struct kvp_report *report);
/* Once they have it. */
void kvp_report_locate(struct kvp_report *report);

/* Always comes last: after the finish is queued by @order, or with the round's @err. */
int kvp_report_end(struct kvp_report *report, struct kvp_order *order, int err);

#endif
