/* times.c - two moments, written in a usual way and in any zones, are as far apart as they were. */
#include <math.h>
#include <time.h>

#include "tests/fuzz/harness/fuzz.h"
#include "tools/trace/trace.h"

#define YEAR_2001_S 978307200
#define SPAN_S (UINT64_C(60) * 365 * 86400)

/* Each has only one reading. */
static const char *const formats[] = {
	"%Y-%m-%d %H:%M:%S",	"%Y-%m-%dT%H:%M:%S",	 "%Y/%m/%d %I:%M:%S %p",
	"%d %b %Y %H:%M:%S",	"%B %d, %Y %I:%M:%S %p", "%a, %d %b %Y %H:%M:%S",
	"%a %b %e %H:%M:%S %Y", "%Y%m%d %H:%M:%S",	 "%Y-%m-%d %H:%M:%S.250",
};

/* Writes a row, and returns its moment. */
static double write_row(FILE *out, struct input *input, const char *format)
{
	time_t moment = YEAR_2001_S + (time_t)(take_number(input, 4) % SPAN_S), local;
	/* A zone follows the time of day. */
	int zone = (int)(take_number(input, 1) % 97) * (format[strlen(format) - 1] != 'Y');
	int minutes = zone ? (zone - 48) * 15 : 0;
	char text[64];
	struct tm parts;

	local = moment + 60 * minutes;
	require(strftime(text, sizeof(text), format, gmtime_r(&local, &parts)));
	fprintf(out, "\"%s", text);
	if (zone)
		fprintf(out, zone % 2 ? "%c%02d:%02d" : " %c%02d%02d", minutes < 0 ? '-' : '+',
			abs(minutes) / 60, abs(minutes) % 60);
	fputs("\",1,1\n", out);
	return (double)moment;
}

static void run(struct input input)
{
	const char *format = formats[take_number(&input, 1) % ARRAY_SIZE(formats)];
	struct kvp_trace trace;
	struct stream file;
	double first_s, gap_s;

	stream_open(&file);
	fputs("TIMESTAMP,ContextTokens,GeneratedTokens\n", file.out);
	first_s = write_row(file.out, &input, format);
	gap_s = write_row(file.out, &input, format) - first_s;
	fflush(file.out);
	require_ok(kvp_trace_read(as_file(file.bytes, file.len_bytes), 0, &trace));
	require_msg(fabs(trace.requests[1].time_s - trace.requests[0].time_s - gap_s) < 1e-3,
		    "these are not %.0f s apart:\n%s", gap_s, file.bytes);
	kvp_trace_free(&trace);
	stream_close(&file);
}

const struct target times_target = {
	.name = "times",
	.quick_runs = 1000,
	.max_bytes = 11,
	.seeds = TEXTS("0123456789a"),
	.run = run,
};
