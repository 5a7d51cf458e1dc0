/* contents.h - all the bytes of a file or a pipe, and the same as UTF-8. */
#ifndef KVP_CLI_CONTENTS_H
#define KVP_CLI_CONTENTS_H

#include <stddef.h>

/* It starts as zeros. The caller frees @data, even after an error. */
struct kvp_contents {
	char *data; /* a NUL follows it */
	size_t len;
};

/* -EFBIG for more than @max_bytes. Sets no message. */
int kvp_contents_read(int fd, size_t max_bytes, struct kvp_contents *contents);

/*
 * Converts what begins with the mark of UTF-16 or UTF-32, which becomes UTF-8's. Damage gives
 * -EINVAL, and leaves what came before it.
 */
int kvp_contents_to_utf8(struct kvp_contents *contents);

#endif
