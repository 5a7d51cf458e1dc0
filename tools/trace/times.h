/*
 * times.h - read when requests arrived.
 *
 * One date seldom shows whether its day or its month comes first. So requests get
 * their time of day as they are read, and their dates when all have been seen.
 */
#ifndef KVP_TOOLS_TRACE_TIMES_H
#define KVP_TOOLS_TRACE_TIMES_H

#include "tools/trace/reader.h"

enum kvp_time_kind {
	KVP_TIME_UNSEEN,
	KVP_TIME_NUMBER,
	KVP_TIME_CLOCK,
	KVP_TIME_DATE,
};

struct kvp_date_run;

/* Starts zeroed, but for the first two, which the format sets. */
struct kvp_times {
	double unit_s; /* of a plain number that is too small to be a Unix time */
	bool point_is_decimal;
	enum kvp_time_kind kind;
	double latest_clock_s;
	struct kvp_date_run *runs; /* [nr_runs]: consecutive requests of one date */
	uint64_t nr_runs, room_runs;
};

/* For the present request, before it is added. */
int kvp_times_read(struct kvp_reader *reader, struct kvp_times *times, const char *name,
		   const char *text, double *time_s);

/* Adds the dates to the times of the trace's requests. */
int kvp_times_finish(struct kvp_reader *reader, struct kvp_times *times);
void kvp_times_free(struct kvp_times *times);

#endif
