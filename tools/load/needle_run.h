/* needle_run.h - one run of kvpager load --needles, and what it leaves for the report. */
#ifndef KVP_TOOLS_LOAD_NEEDLE_RUN_H
#define KVP_TOOLS_LOAD_NEEDLE_RUN_H

#include <stdio.h>

#include "tools/load/histogram.h"
#include "tools/load/needle_checks.h"

struct kvp_needle_config {
	struct kvp_load_config load; /* with one sequence; a chunk of 0 is chosen to suit RAM */
	uint32_t nr_needles;
	uint32_t gap;
	int margin; /* enum kvp_margin */
};

extern const char *const kvp_margin_names[];

enum kvp_needle_phase {
	KVP_NEEDLES_SETUP,
	KVP_NEEDLES_PLANT,
	KVP_NEEDLES_FILL,
	KVP_NEEDLES_DECODE,
	KVP_NEEDLES_AUDIT,
	KVP_NEEDLES_GRADE,
	KVP_NR_NEEDLE_PHASES,
};

/* Starts zeroed but for @config. */
struct kvp_needle_run {
	const struct kvp_needle_config *config;
	enum kvp_needle_phase phase;
	struct kvp_needles needles;
	struct kvp_seeker seeker;
	struct kvp_needle_checker checker;
	struct kvp_progress progress;

	/* Results. */
	int err;
	char error[640];
	bool interrupted;
	char device_name[256];
	struct kvp_verdicts verdicts;
	struct kvp_sample *samples;
	size_t nr_samples;
	struct kvp_histogram step_ns;
	struct kvp_histogram attend_ns;
	uint64_t phase_ns[KVP_NR_NEEDLE_PHASES];
	uint32_t tokens_filled;
	struct kvp_stats
		decoding; /* the counters of reads and recall, over the timed steps alone */
	uint64_t process_read_bytes; /* the same by the kernel's count */
	bool has_process_reads;
	struct kvp_seq_stats sequence; /* as those steps ended */
	struct kvp_stats loaded; /* likewise */
	uint64_t serving_peak_rss_bytes; /* likewise */
	struct kvp_stats final;
};

/* Opens a pager, goes through the phases and closes it. Free @run->samples afterwards. */
void kvp_needle_run(struct kvp_needle_run *run);

/* Why the run counts as failed, or NULL. A needle that is missed is a result, not a failure. */
const char *kvp_needle_run_failure(const struct kvp_needle_run *run);

void kvp_needle_report_print(const struct kvp_needle_run *run, FILE *out);
/* Returns 0, or -1 if the object could not be built or written. */
int kvp_needle_report_print_json(const struct kvp_needle_run *run, FILE *out);

int kvp_needle_load_main(int argc, char **argv);

#endif
