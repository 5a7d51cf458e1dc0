/* progress.h - a status line on stderr that messages from any thread do not garble. */
#ifndef KVP_TOOLS_LOAD_PROGRESS_H
#define KVP_TOOLS_LOAD_PROGRESS_H

#include <pthread.h>
#include <stdbool.h>
#include <stdint.h>

#include "pager/kvpager.h"

struct kvp_progress {
	bool quiet;
	bool terminal; /* rewrite one line; otherwise add one now and then */
	uint64_t shown_ns;

	pthread_mutex_t lock; /* guards stderr and the field below */
	bool line_open;
};

void kvp_progress_init(struct kvp_progress *progress, bool quiet);

/* Also erases the status line. */
void kvp_progress_destroy(struct kvp_progress *progress);

/* Shows @status, unless it is too soon for another and this is not @news. One thread only. */
void kvp_progress_show(struct kvp_progress *progress, const char *status, bool news);

/* Prints "kvpager load: @label@message" on a line of its own, even when quiet. */
void kvp_progress_message(struct kvp_progress *progress, const char *label, const char *message);

/* The same as a pager's log, whose context is the progress. */
void kvp_progress_log(void *progress, enum kvp_log_level level, const char *message);

#endif
