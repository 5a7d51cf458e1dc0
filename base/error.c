/* error.c - the message that goes with a negative errno. */
#include "base/error.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "base/printable.h"

/* Per thread, like errno, so that calls without a pager can explain themselves too. */
static _Thread_local char message[KVP_MESSAGE_BYTES];
static _Thread_local char description[96];

void kvp_error_set(const char *format, ...)
{
	char text[KVP_MESSAGE_BYTES];
	va_list args;

	/* The arguments may include the previous message. */
	va_start(args, format);
	vsnprintf(text, sizeof(text), format, args);
	va_end(args);

	kvp_make_printable(text);
	memcpy(message, text, strlen(text) + 1);
}

const char *kvp_error_message(void)
{
	return message;
}

void kvp_first_error_note(struct kvp_first_error *first, int err)
{
	if (err && !first->err) {
		first->err = err;
		memcpy(first->message, message, sizeof(message));
	}
}

int kvp_first_error_raise(const struct kvp_first_error *first)
{
	return first->err ? kvp_fail(first->err, "%s", first->message) : 0;
}

const char *kvp_strerror(int err)
{
	return strerror_r(-err, description, sizeof(description));
}
