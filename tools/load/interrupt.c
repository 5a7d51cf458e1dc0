/* interrupt.c - let SIGINT and SIGTERM end a run in good order. */
#include "tools/load/interrupt.h"

#include <signal.h>
#include <stddef.h>

static _Atomic int nr_seen;

static void set_handler(void (*handler)(int))
{
	struct sigaction action = { .sa_handler = handler, .sa_flags = SA_RESTART };

	sigaction(SIGINT, &action, NULL);
	sigaction(SIGTERM, &action, NULL);
}

static void count_signal(int number)
{
	(void)number;
	if (++nr_seen >= 2)
		set_handler(SIG_DFL);
}

void kvp_interrupts_catch(void)
{
	set_handler(count_signal);
}

int kvp_interrupts_seen(void)
{
	return nr_seen;
}
