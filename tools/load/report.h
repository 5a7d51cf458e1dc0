/* report.h - the results of a run, for people and for programs. */
#ifndef KVP_TOOLS_LOAD_REPORT_H
#define KVP_TOOLS_LOAD_REPORT_H

#include <jansson.h>
#include <stdio.h>

#include "tools/load/run.h"

/* Why the run counts as failed, or NULL if it does not. */
const char *kvp_report_failure(const struct kvp_load_run *run);
/* The same from its parts. @error is the pager's, or NULL. */
const char *kvp_report_judge(const struct kvp_verdicts *verdicts, const char *error,
			     const struct kvp_stats *final);

/*
 * After a report: names the @failure on stderr, if there is one, and returns the exit status.
 * @error is the run's own, or NULL. A mismatch outranks it, but it is named too.
 */
int kvp_report_conclude(const char *failure, const char *error);

/* Says on stderr what to change, if the pager's @err is for want of room. */
void kvp_report_print_hint(const struct kvp_load_config *config, int err);

/* The lines about the model and the pager. */
void kvp_report_print_pager(const struct kvp_load_config *config, const struct kvp_stats *final,
			    FILE *out);

void kvp_report_print(const struct kvp_load_run *run, FILE *out);

/* Returns 0, or -1 if the object could not be built or written. */
int kvp_report_print_json(const struct kvp_load_run *run, FILE *out);

/* The figures that both forms derive. */

static inline double kvp_report_ratio(uint64_t part, uint64_t whole)
{
	return whole ? (double)part / (double)whole : 0;
}

double kvp_report_tokens_per_second(const struct kvp_load_run *run);
double kvp_report_fill_bytes_per_second(const struct kvp_load_run *run);
double kvp_report_compression(const struct kvp_load_run *run);
uint64_t kvp_report_peak_rss_bytes(void);

/* From the counters of policies that recall. */
struct kvp_recall_rates {
	double skipped_mass; /* estimated, as a mean over the query heads */
	double refaults_per_token;
	double refault_bytes_per_token;
};

struct kvp_recall_rates kvp_report_recall_rates(const struct kvp_stats *stats);
void kvp_report_print_recall(const struct kvp_stats *stats, FILE *out);

/* Whether the pager refused a name, a size or a path, as opposed to running out of something. */
bool kvp_report_is_bad_input(int err);

/* Percentiles in ms; nothing, or JSON's null, without samples. */
void kvp_report_print_latency(const char *label, const struct kvp_histogram *histogram, FILE *out);
json_t *kvp_report_latency_json(const struct kvp_histogram *histogram);

#endif
