/* url.h - where the servers are, and how to log in. Parsing touches no socket. */
#ifndef KVP_DAEMON_REMOTE_URL_H
#define KVP_DAEMON_REMOTE_URL_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define KVP_MAX_SEEDS 32
#define KVP_HOST_BYTES 256

struct kvp_node_name {
	char host[KVP_HOST_BYTES]; /* a name, an address without brackets, or a socket's path */
	uint16_t port; /* 0 for a unix socket */
};

struct kvp_credential {
	char data[1024];
	size_t len_bytes; /* 0 for none */
};

struct kvp_url {
	struct kvp_node_name seeds[KVP_MAX_SEEDS];
	uint32_t nr_seeds;
	uint32_t database;
	struct kvp_credential user, password;
};

/* A message quotes no part of @text: in a mistyped URL, any might be the password. */
int kvp_url_parse(const char *text, struct kvp_url *url);

/* Whether those bytes could be a host's name or address. */
bool kvp_is_host(const char *text, size_t len_bytes);

/* Digits alone, worth no more than @max. */
bool kvp_parse_decimal(const char *text, size_t len_bytes, uint32_t max, uint32_t *out);

#endif
