/* run.h - one run of the load: what its threads share, and what it leaves for the report. */
#ifndef KVP_TOOLS_LOAD_RUN_H
#define KVP_TOOLS_LOAD_RUN_H

#include "tools/load/histogram.h"
#include "tools/load/progress.h"
#include "tools/load/scheduler.h"
#include "tools/load/verify.h"

enum kvp_phase {
	KVP_PHASE_SETUP,
	KVP_PHASE_FILL,
	KVP_PHASE_DECODE,
	KVP_PHASE_AUDIT,
	KVP_NR_PHASES,
};

struct kvp_load_counts {
	_Atomic uint64_t sequences_started;
	_Atomic uint64_t sequences_finished;
	_Atomic uint64_t sequences_audited;
	_Atomic uint64_t layers_audited;
	_Atomic uint64_t tokens_prefilled;
	_Atomic uint64_t tokens_decoded;
	_Atomic uint64_t turns;
	_Atomic uint64_t forks;
	_Atomic uint64_t truncations;
	_Atomic uint64_t truncations_refused;
	_Atomic uint64_t drafts;
	/* Summed over the audited sequences. */
	_Atomic uint64_t dense_16bit_bytes;
	_Atomic uint64_t footprint_bytes;
};

/* The first error of the run. */
struct kvp_load_failure {
	_Atomic int err;
	enum kvp_phase phase;
	char message[640];
};

/* Starts zeroed but for @config. */
struct kvp_load_run {
	const struct kvp_load_config *config;
	enum kvp_phase phase; /* changes only while no worker runs */
	struct kvp_pager *pager;
	struct kvp_model *model;
	struct kvp_scheduler scheduler;
	struct kvp_gate gate;
	struct kvp_progress progress;
	_Atomic uint32_t next_to_audit;
	_Atomic uint32_t nr_complaints;

	/* Results. */
	char device_name[256];
	struct kvp_load_failure failure;
	struct kvp_load_counts counts;
	struct kvp_verdicts verdicts;
	struct kvp_histogram step_ns;
	struct kvp_histogram first_token_ns;
	bool interrupted;
	uint64_t phase_ns[KVP_NR_PHASES];
	uint64_t serving_ns; /* the decode phase without verification */
	uint64_t tokens_filled; /* in the fill phase */
	uint64_t serving_pages_faulted;
	uint64_t serving_read_bytes;
	struct kvp_stats loaded; /* the pager as the decode phase ended */
	struct kvp_stats final;
};

/* Opens a pager, goes through the phases and closes it. The outcome is in @run. */
void kvp_load_run(struct kvp_load_run *run);

/* A sequence with the run's policy. On an error it fails the run. */
int kvp_load_create_seq(struct kvp_load_run *run, struct kvp_seq **out);

/* The pager's counters. On an error it fails the run and gives zeros. */
struct kvp_stats kvp_load_stats(struct kvp_load_run *run);

/* Ends the run for the pager's @err, which this thread got while @doing something. */
void kvp_load_fail(struct kvp_load_run *run, int err, const char *doing);

#endif
