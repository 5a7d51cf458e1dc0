/* metrics.c - write the metrics. */
#include "daemon/metrics.h"

#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>

#include "base/error.h"
#include "base/util.h"
#include "daemon/figures.h"

static const char *const ops[KVP_NR_BLOCK_OPS] = { "probe", "get", "put", "delete" };
static const char *const tiers[KVP_NR_CACHE_TIERS] = { "ram", "disk", "remote" };
static const char *const protocols[KVP_NR_PROTOCOLS] = { "native", "resp" };
static const char *const offences[KVP_NR_OFFENCES] = { "malformed", "limit", "stalled" };
static const char *const refusals[KVP_NR_REFUSALS] = { "password", "tenant_full", "login_timeout",
						       "lobby_full", "resources" };

static void describe_as(FILE *out, const char *name, const char *type, const char *help)
{
	fprintf(out, "# HELP kvpager_%s %s\n# TYPE kvpager_%s %s\n", name, help, name, type);
}

static void describe(FILE *out, const char *name, const char *help)
{
	describe_as(out, name, strstr(name, "_total") ? "counter" : "gauge", help);
}

/* Leaves the labels open. A name is UTF-8 and one line: the settings see to that. */
static void begin_sample(FILE *out, const char *name, const struct kvp_tenant *tenant)
{
	fprintf(out, "kvpager_%s{tenant=\"", name);
	for (const char *at = tenant->name; *at; at++) {
		if (*at == '"' || *at == '\\')
			fputc('\\', out);
		fputc(*at, out);
	}
	fputc('"', out);
}

static void write_figures(FILE *out, const struct kvp_snapshot *snapshots, uint32_t nr_tenants)
{
	const char *name = "";

	for (const struct kvp_figure *figure = kvp_figures; figure->key; figure++) {
		if (figure->metric) {
			name = figure->metric;
			describe(out, name, figure->help);
		}
		for (uint32_t i = 0; i < nr_tenants; i++) {
			if (!kvp_snapshot_has_tier(&snapshots[i], figure->tier))
				continue;
			begin_sample(out, name, snapshots[i].tenant);
			fprintf(out, "%s} %" PRIu64 "\n", figure->labels ? figure->labels : "",
				kvp_snapshot_value(&snapshots[i], figure));
		}
	}
}

static void write_histogram(FILE *out, const struct kvp_tenant *tenant, int op, int tier)
{
	const struct kvp_latency *latency = &tenant->counters.latency[op][tier];
	uint64_t count = 0;
	char labels[64];

	snprintf(labels, sizeof(labels), ",op=\"%s\",tier=\"%s\"", ops[op], tiers[tier]);
	for (uint32_t bucket = 0; bucket < KVP_LATENCY_BUCKETS; bucket++) {
		char bound[16] = "+Inf";

		if (bucket < KVP_LATENCY_BUCKETS - 1)
			snprintf(bound, sizeof(bound), "%.7g",
				 (double)kvp_latency_bound_ns(bucket) / 1e9);
		count += latency->counts[bucket];
		begin_sample(out, "batch_duration_seconds_bucket", tenant);
		fprintf(out, "%s,le=\"%s\"} %" PRIu64 "\n", labels, bound, count);
	}
	begin_sample(out, "batch_duration_seconds_sum", tenant);
	fprintf(out, "%s} %.9f\n", labels, (double)latency->sum_ns / 1e9);
	begin_sample(out, "batch_duration_seconds_count", tenant);
	fprintf(out, "%s} %" PRIu64 "\n", labels, count);
}

static void write_tenants(FILE *out, const struct kvp_snapshot *snapshots, uint32_t nr_tenants)
{
	write_figures(out, snapshots, nr_tenants);
	describe(out, "io_info", "How the disk is read and written.");
	for (uint32_t i = 0; i < nr_tenants; i++) {
		begin_sample(out, "io_info", snapshots[i].tenant);
		fprintf(out, ",engine=\"%s\",direct=\"%s\"} 1\n", snapshots[i].pager.io_engine,
			snapshots[i].pager.direct_io ? "true" : "false");
	}
	describe_as(out, "batch_duration_seconds", "histogram",
		    "Time to run a batch, by the slowest tier that it waited for.");
	for (uint32_t i = 0; i < nr_tenants; i++)
		for (int op = 0; op < KVP_NR_BLOCK_OPS; op++)
			for (int tier = 0; tier < KVP_NR_CACHE_TIERS; tier++)
				if (kvp_snapshot_has_tier(&snapshots[i], tier))
					write_histogram(out, snapshots[i].tenant, op, tier);
}

static void write_series(FILE *out, const char *name, const char *help, const char *label,
			 const char *const *kinds, const uint64_t *values, size_t count)
{
	describe(out, name, help);
	for (size_t i = 0; i < count; i++)
		fprintf(out, "kvpager_%s{%s=\"%s\"} %" PRIu64 "\n", name, label, kinds[i],
			values[i]);
}

static void write_daemon(FILE *out, struct kvp_daemon *daemon)
{
	struct kvp_roster_stats stats;

	kvp_roster_stats(daemon->roster, &stats);
	write_series(out, "build_info", "The release.", "version",
		     (const char *[]){ kvp_version() }, (uint64_t[]){ 1 }, 1);
	describe(out, "start_time_seconds", "When the daemon started, since 1970.");
	fprintf(out, "kvpager_start_time_seconds %.3f\n", (double)daemon->started_unix_ms / 1e3);
	write_series(out, "reloads_total", "Times that the settings were read again.", "result",
		     (const char *[]){ "ok", "failed" },
		     (uint64_t[]){ daemon->nr_reloads, daemon->nr_failed_reloads }, 2);
	write_series(out, "accepted_connections_total", "Connections accepted.", "protocol",
		     protocols, stats.lobby.arrivals, KVP_NR_PROTOCOLS);
	write_series(out, "anonymous_connections", "Connections without a tenant.", "protocol",
		     protocols, stats.lobby.connections, KVP_NR_PROTOCOLS);
	write_series(out, "anonymous_offences_total", "Their offences.", "kind", offences,
		     stats.lobby.offences, KVP_NR_OFFENCES);
	write_series(out, "refusals_total", "Logins and connections refused.", "reason", refusals,
		     stats.refusals, KVP_NR_REFUSALS);
}

int kvp_metrics_write(struct kvp_daemon *daemon, FILE *out)
{
	const uint32_t nr_tenants = daemon->nr_tenants;
	struct kvp_snapshot *snapshots = calloc(nr_tenants, sizeof(*snapshots));
	int err = 0;

	if (!snapshots)
		return kvp_fail(-ENOMEM, "the system refused memory for the metrics");
	for (uint32_t i = 0; !err && i < nr_tenants; i++)
		err = kvp_snapshot_take(daemon, i, &snapshots[i]);
	if (!err) {
		write_daemon(out, daemon);
		write_tenants(out, snapshots, nr_tenants);
	}
	free(snapshots);
	return err;
}
