/* printable.h - keep users' text in a message from forging log lines or steering a terminal. */
#ifndef KVP_BASE_PRINTABLE_H
#define KVP_BASE_PRINTABLE_H

#include <ctype.h>

static inline void kvp_make_printable(char *text)
{
	for (; *text; text++)
		if (iscntrl((unsigned char)*text))
			*text = '?';
}

#endif
