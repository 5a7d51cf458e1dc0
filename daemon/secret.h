/* secret.h - a password, kept as a digest so that comparing it takes the same time always. */
#ifndef KVP_DAEMON_SECRET_H
#define KVP_DAEMON_SECRET_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define KVP_MAX_SECRET_BYTES 512

struct kvp_secret {
	bool is_set;
	uint8_t digest[32];
};

struct kvp_secret kvp_secret_of(const void *password, size_t len_bytes);

/* One that is not set matches none. */
bool kvp_secret_matches(const struct kvp_secret *a, const struct kvp_secret *b);

/* From @password or from @file, whichever is not NULL. If neither, *@out is not set. */
int kvp_secret_load(const char *password, const char *file, struct kvp_secret *out);

#endif
