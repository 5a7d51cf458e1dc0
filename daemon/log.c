/* log.c - the daemon's log. */
#include "daemon/log.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stdlib.h>

#include "base/util.h"
#include "cli/text.h"

#define MAX_LINE_BYTES 2048
#define SPARING_LINES_PER_SECOND 10

/* Standard error is unbuffered, and a line must not be cut up by another writer's. */
__attribute__((format(printf, 1, 0))) static void write_line(const char *format, va_list args)
{
	char message[MAX_LINE_BYTES], line[4 * MAX_LINE_BYTES];
	FILE *out = fmemopen(line, sizeof(line), "w");

	vsnprintf(message, sizeof(message), format, args);
	if (!out)
		return;
	kvp_text_print(out, message);
	if (!fclose(out))
		fprintf(stderr, "kvpagerd: %s\n", line);
}

void kvp_log(const char *format, ...)
{
	va_list args;

	va_start(args, format);
	write_line(format, args);
	va_end(args);
}

static bool may_log(uint64_t *nr_withheld)
{
	static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
	static uint64_t second, nr_lines;
	uint64_t now = kvp_now_ns() / 1000000000;
	bool may;

	pthread_mutex_lock(&lock);
	if (now > second) {
		*nr_withheld = kvp_excess(nr_lines, SPARING_LINES_PER_SECOND);
		second = now;
		nr_lines = 0;
	}
	may = nr_lines++ < SPARING_LINES_PER_SECOND;
	pthread_mutex_unlock(&lock);
	return may;
}

void kvp_log_sparingly(const char *format, ...)
{
	uint64_t nr_withheld = 0;
	va_list args;

	if (!may_log(&nr_withheld))
		return;
	if (nr_withheld)
		kvp_log("%" PRIu64 " more such messages were left out", nr_withheld);
	va_start(args, format);
	write_line(format, args);
	va_end(args);
}
