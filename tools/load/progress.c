/* progress.c - a status line on stderr that messages from any thread do not garble. */
#include "tools/load/progress.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include "base/util.h"
#include "cli/text.h"

#define TERMINAL_INTERVAL_NS UINT64_C(200000000)
#define LOG_INTERVAL_NS UINT64_C(5000000000)
#define ERASE_LINE "\r\033[K"

void kvp_progress_init(struct kvp_progress *progress, bool quiet)
{
	const char *term = getenv("TERM");

	*progress = (struct kvp_progress){
		.quiet = quiet,
		.terminal = isatty(STDERR_FILENO) && term && strcmp(term, "dumb") != 0,
	};
	pthread_mutex_init(&progress->lock, NULL);
}

static int terminal_columns(void)
{
	struct winsize size;

	return !ioctl(STDERR_FILENO, TIOCGWINSZ, &size) && size.ws_col ? size.ws_col : 80;
}

void kvp_progress_show(struct kvp_progress *progress, const char *status, bool news)
{
	uint64_t interval_ns = progress->terminal ? TERMINAL_INTERVAL_NS : LOG_INTERVAL_NS;
	uint64_t now_ns = kvp_now_ns();

	if (progress->quiet || (!news && now_ns - progress->shown_ns < interval_ns))
		return;
	progress->shown_ns = now_ns;
	pthread_mutex_lock(&progress->lock);
	/* A line that wrapped could not be erased. */
	if (progress->terminal)
		fprintf(stderr, ERASE_LINE "%.*s", terminal_columns() - 1, status);
	else
		fprintf(stderr, "%s\n", status);
	progress->line_open = progress->terminal;
	pthread_mutex_unlock(&progress->lock);
}

static void clear_locked(struct kvp_progress *progress)
{
	if (progress->line_open)
		fputs(ERASE_LINE, stderr);
	progress->line_open = false;
}

void kvp_progress_message(struct kvp_progress *progress, const char *label, const char *message)
{
	pthread_mutex_lock(&progress->lock);
	clear_locked(progress);
	fprintf(stderr, "kvpager load: %s", label);
	kvp_text_print(stderr, message);
	fputc('\n', stderr);
	pthread_mutex_unlock(&progress->lock);
}

void kvp_progress_log(void *progress, enum kvp_log_level level, const char *message)
{
	kvp_progress_message(progress, level == KVP_LOG_ERROR ? "error: " : "warning: ", message);
}

void kvp_progress_destroy(struct kvp_progress *progress)
{
	clear_locked(progress);
	pthread_mutex_destroy(&progress->lock);
}
