/* times.c - read numbers, times of day and dates as moments. */
#include "tools/trace/times.h"

#include <ctype.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "base/util.h"
#include "tools/trace/fields.h"

#define MAX_TIME_BYTES 64
#define HOUR_S 3600
#define DAY_S 86400

struct kvp_date_run {
	uint64_t first_request;
	char words[MAX_TIME_BYTES]; /* the date, with single spaces for its punctuation */
};

struct moment {
	char words[MAX_TIME_BYTES];
	double clock_s;
	double period_s; /* after which the clock starts again */
};

/* For strptime(), which takes short and long names alike. */
static const char *const date_formats[] = {
	"%Y %m %d", "%d %m %Y", "%m %d %Y", "%d %b %Y",	   "%b %d %Y",	  "%Y %b %d", "%d %m %y",
	"%m %d %y", "%y %m %d", "%d %b %y", "%a %d %b %Y", "%a %b %d %Y", "%Y%m%d",
};

/* Reads one or two digits, or returns -1. */
static int take_digits(const char **text)
{
	int value = -1;

	for (int i = 0; i < 2 && isdigit((unsigned char)**text); i++)
		value = (i ? value * 10 : 0) + *(*text)++ - '0';
	return value;
}

static bool take_word(const char **text, const char *word)
{
	const char *at = *text + strspn(*text, " ");
	size_t len = strlen(word);

	if (strncasecmp(at, word, len) != 0 || isalpha((unsigned char)at[len]))
		return false;
	*text = at + len;
	return true;
}

static double take_fraction(const char **text)
{
	double fraction = 0, weight = 0.1;

	if ((**text != '.' && **text != ',') || !isdigit((unsigned char)(*text)[1]))
		return -1;
	for ((*text)++; isdigit((unsigned char)**text); (*text)++) {
		fraction += (**text - '0') * weight;
		weight /= 10;
	}
	return fraction;
}

/* Moves the clock to UTC. Returns false for an offset that no zone has. */
static bool take_zone(const char **text, double *clock_s)
{
	const char *at;
	int sign, hours, minutes;

	if (!take_word(text, "Z") && !take_word(text, "UTC"))
		take_word(text, "GMT");
	at = *text + strspn(*text, " ");
	if ((*at != '+' && *at != '-') || !isdigit((unsigned char)at[1]))
		return true;
	sign = *at++ == '-' ? -1 : 1;
	hours = take_digits(&at);
	at += *at == ':';
	minutes = take_digits(&at);
	*text = at;
	*clock_s -= sign * (hours * HOUR_S + (minutes < 0 ? 0 : minutes * 60));
	return hours < 24 && minutes < 60;
}

static bool take_clock(const char **text, struct moment *moment)
{
	int hours = take_digits(text), minutes, seconds = 0;
	bool has_seconds, after_noon;
	double fraction;

	(*text)++;
	minutes = take_digits(text);
	has_seconds = **text == ':';
	if (has_seconds) {
		(*text)++;
		seconds = take_digits(text);
	}
	fraction = take_fraction(text);
	/* Excel saves a time that has a fraction as "15:46.7", without its hour or date. */
	if (!has_seconds && fraction >= 0) {
		moment->clock_s = hours * 60 + minutes + fraction;
		moment->period_s = HOUR_S;
		return hours < 60 && minutes >= 0 && minutes < 60;
	}
	after_noon = take_word(text, "PM");
	if (after_noon || take_word(text, "AM")) {
		if (hours > 12)
			return false;
		hours = hours % 12 + 12 * after_noon;
	}
	moment->clock_s = hours * HOUR_S + minutes * 60 + seconds + fmax(fraction, 0);
	return take_zone(text, &moment->clock_s) && hours < 24 && minutes >= 0 && minutes < 60 &&
	       seconds >= 0 && seconds <= 60;
}

static bool starts_clock(const char *text, const char *at)
{
	size_t len = strspn(at, KVP_DIGITS);

	return (len == 1 || len == 2) && at[len] == ':' &&
	       (at == text || !isdigit((unsigned char)at[-1]));
}

static bool split(const char *text, struct moment *moment)
{
	bool has_clock = false, gap = false;
	size_t len = 0;

	*moment = (struct moment){ .period_s = DAY_S };
	if (strlen(text) >= sizeof(moment->words))
		return false;
	for (const char *at = text; *at;) {
		if (starts_clock(text, at)) {
			if (has_clock || !take_clock(&at, moment))
				return false;
			has_clock = gap = true;
		} else if (!isalnum((unsigned char)*at) ||
			   (toupper((unsigned char)*at) == 'T' && starts_clock(text, at + 1))) {
			gap = true;
			at++;
		} else {
			if (gap && len)
				moment->words[len++] = ' ';
			moment->words[len++] = *at++;
			gap = false;
		}
	}
	return len ? moment->period_s == DAY_S : has_clock;
}

static bool parse_date(const char *words, const char *format, double *time_s)
{
	struct tm date = { 0 };
	const char *end = strptime(words, format, &date);
	int day = date.tm_mday;

	/* A space in a format also matches nothing, and %Y also takes a day's two digits. */
	if (!end || *end || date.tm_year < 0 || !strchr(words, ' ') != !strchr(format, ' '))
		return false;
	*time_s = (double)timegm(&date);
	return date.tm_mday == day;
}

static bool is_date(const char *words)
{
	double time_s;

	for (size_t i = 0; i < ARRAY_SIZE(date_formats); i++)
		if (parse_date(words, date_formats[i], &time_s))
			return true;
	return false;
}

/* -EINVAL, without a message, if it is no date. */
static int note_date(struct kvp_reader *reader, struct kvp_times *times, const char *words)
{
	struct kvp_date_run *runs;

	if (times->nr_runs && !strcmp(times->runs[times->nr_runs - 1].words, words))
		return 0;
	if (!is_date(words))
		return -EINVAL;
	runs = kvp_reader_grow(reader, times->runs, &times->room_runs, times->nr_runs + 1,
			       sizeof(*runs));
	if (!runs)
		return -ENOMEM;
	times->runs = runs;
	runs[times->nr_runs].first_request = reader->trace->nr_requests;
	memcpy(runs[times->nr_runs++].words, words, MAX_TIME_BYTES);
	return 0;
}

/* Without a date, a clock that goes far back has started again. */
static double unwind_clock(struct kvp_times *times, const struct moment *moment)
{
	double nr_periods = 0;

	if (times->kind == KVP_TIME_CLOCK)
		nr_periods = round((times->latest_clock_s - moment->clock_s) / moment->period_s);
	times->latest_clock_s = moment->clock_s + nr_periods * moment->period_s;
	return times->latest_clock_s;
}

/* The first number sets the unit for all. A Unix time shows its own by its size. */
static double scale_number(struct kvp_times *times, double number)
{
	if (times->kind == KVP_TIME_UNSEEN && number >= 1e9)
		times->unit_s = pow(1000, -floor(log10(number / 1e8) / 3));
	return number * times->unit_s;
}

int kvp_times_read(struct kvp_reader *reader, struct kvp_times *times, const char *name,
		   const char *text, double *time_s)
{
	enum kvp_time_kind kind = KVP_TIME_DATE;
	struct moment moment;
	double number;
	int err = 0;

	if (!*text)
		return kvp_reader_fail(reader, "%.40s is empty", name);
	if (kvp_field_real(text, times->point_is_decimal, &number)) {
		kind = KVP_TIME_NUMBER;
		*time_s = scale_number(times, number);
		err = fabs(*time_s) < 1e15 ? 0 : -EINVAL;
	} else if (!split(text, &moment)) {
		err = -EINVAL;
	} else if (!moment.words[0]) {
		kind = KVP_TIME_CLOCK;
		*time_s = unwind_clock(times, &moment);
	} else {
		*time_s = moment.clock_s;
		err = note_date(reader, times, moment.words);
	}
	if (err == -EINVAL)
		return kvp_reader_fail(
			reader, "%.40s '%.60s' is not a number or a time like 2023-11-16 18:15:46",
			name, text);
	if (!err && times->kind != KVP_TIME_UNSEEN && kind != times->kind)
		return kvp_reader_fail(
			reader, "%.40s '%.60s' is not written like the times above it", name, text);
	times->kind = kind;
	return err;
}

/* Returns how many runs @format reads, and how far their dates move in all. */
static uint64_t try_format(const struct kvp_times *times, const char *format, double *travel_s)
{
	double time_s, previous_s = 0;

	*travel_s = 0;
	for (uint64_t i = 0; i < times->nr_runs; i++) {
		if (!parse_date(times->runs[i].words, format, &time_s))
			return i;
		if (i)
			*travel_s += fabs(time_s - previous_s);
		previous_s = time_s;
	}
	return times->nr_runs;
}

/* Of the formats that read every date, the one that keeps them closest together. */
static int choose_format(struct kvp_reader *reader, const struct kvp_times *times,
			 const char **format)
{
	double travel_s, least_s = INFINITY, most_s = 0;
	uint64_t furthest = 0;

	for (size_t i = 0; i < ARRAY_SIZE(date_formats); i++) {
		uint64_t nr_read = try_format(times, date_formats[i], &travel_s);

		furthest = kvp_max(furthest, nr_read);
		if (nr_read < times->nr_runs)
			continue;
		most_s = fmax(most_s, travel_s);
		if (travel_s < least_s) {
			least_s = travel_s;
			*format = date_formats[i];
		}
	}
	if (furthest < times->nr_runs) {
		reader->line = reader->lines[times->runs[furthest].first_request];
		return kvp_reader_fail(reader,
				       "its date is not written like those above it; write all as "
				       "2023-11-16");
	}
	if (most_s > least_s) {
		reader->line = reader->lines[0];
		kvp_reader_note(reader,
				"the dates have more than one reading; '%s' keeps them closest "
				"together, and only the trace's duration depends on it",
				*format);
	}
	return 0;
}

int kvp_times_finish(struct kvp_reader *reader, struct kvp_times *times)
{
	struct kvp_trace *trace = reader->trace;
	uint64_t end = trace->nr_requests;
	const char *format = date_formats[0];
	int err = times->nr_runs ? choose_format(reader, times, &format) : 0;

	for (uint64_t i = times->nr_runs; !err && i--;) {
		double date_s = 0;

		parse_date(times->runs[i].words, format, &date_s);
		while (end > times->runs[i].first_request)
			trace->requests[--end].time_s += date_s;
	}
	return err;
}

void kvp_times_free(struct kvp_times *times)
{
	free(times->runs);
}
