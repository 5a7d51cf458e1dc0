/* watch.c - a line of a daemon's figures for each interval, as vmstat prints them. */
#include <time.h>

#include "base/error.h"
#include "cli/text.h"
#include "tools/store/live.h"

#define LINES_PER_HEADING 20

/* Of a figure in all tenants, or of its growth since an earlier report, which may be NULL. */
static double sum(const json_t *report, const json_t *earlier, const char *key)
{
	const json_t *tenants = json_object_get(report, "tenants");
	const json_t *before = json_object_get(earlier, "tenants");
	uint64_t total = 0;

	for (size_t i = 0; i < json_array_size(tenants); i++)
		total += kvp_excess(kvp_live_figure(json_array_get(tenants, i), key),
				    kvp_live_figure(json_array_get(before, i), key));
	return (double)total;
}

static void print_cell(double value)
{
	const char *unit = " kMGTP";

	for (; value >= 9999.5 && unit[1]; unit++)
		value /= 1024;
	printf(*unit == ' ' ? " %5.0f" : " %4.0f%c", value, *unit);
}

static void print_share(double part, double whole, double scale)
{
	if (whole > 0)
		print_cell(part / whole * scale);
	else
		printf(" %5s", "-");
}

static double uptime(const json_t *report)
{
	return json_number_value(json_object_get(report, "uptime_seconds"));
}

static void print_line(const json_t *now, const json_t *then)
{
	static const char *const rates[] = {
		"get_blocks", "put_blocks",	 "get_bytes",
		"put_bytes",  "disk_read_bytes", "disk_written_bytes"
	};
	static const char *const hits[] = { "ram_hits", "disk_hits", "remote_hits", "get_failed" };

	print_cell(sum(now, NULL, "native_connections") + sum(now, NULL, "resp_connections"));
	print_cell(sum(now, NULL, "ram_used_bytes"));
	print_cell(sum(now, NULL, "disk_used_bytes"));
	for (size_t i = 0; i < ARRAY_SIZE(rates); i++)
		print_share(sum(now, then, rates[i]), uptime(now) - uptime(then), 1);
	for (size_t i = 0; i < ARRAY_SIZE(hits); i++)
		print_share(sum(now, then, hits[i]), sum(now, then, "get_blocks"), 100);
	print_share(sum(now, then, "get_ns"), sum(now, then, "get_batches"), 1e-3);
	putchar('\n');
}

/* After a restart, as at first, the line is of the time since the daemon started. */
static void print_report(json_t *now, const json_t *then, bool json, uint64_t nr_printed)
{
	if (then &&
	    kvp_live_figure(now, "started_unix_ms") != kvp_live_figure(then, "started_unix_ms")) {
		kvp_complain("stat", "the daemon has restarted");
		then = NULL;
	}
	if (json) {
		json_dumpf(now, stdout, JSON_COMPACT);
		putchar('\n');
		return;
	}
	if (!(nr_printed % LINES_PER_HEADING))
		puts("       ---used---- -blocks/s-- --bytes/s-- -disk B/s-- ------% of "
		     "gets-------- get\n"
		     " conns   ram  disk   get   put   get   put  read write   ram  disk remot  "
		     "miss    us");
	print_line(now, then);
}

int kvp_live_watch(const struct kvp_live_args *args, double seconds, uint32_t count)
{
	const struct timespec pause = { (time_t)seconds,
					(long)((seconds - (double)(time_t)seconds) * 1e9) };
	json_t *then = NULL, *now;
	uint64_t nr_printed = 0;
	int err = 0;

	for (uint64_t i = 0; (!count || i < count) && kvp_live_is_absence(err); i++) {
		int former = err;

		if (i)
			nanosleep(&pause, NULL);
		err = kvp_live_ask(args, 0, &now);
		if (err && err != former)
			kvp_complain("stat", kvp_error_message());
		if (err)
			continue;
		print_report(now, then, args->json, nr_printed++);
		json_decref(then);
		then = now;
		if (fflush(stdout))
			break;
	}
	json_decref(then);
	if (!kvp_live_is_absence(err))
		return KVP_EXIT_USAGE;
	return nr_printed ? KVP_EXIT_OK : KVP_EXIT_FAILURE;
}
