/* address.h - where the daemon listens: a unix socket's path, or a TCP address. */
#ifndef KVP_DAEMON_ADDRESS_H
#define KVP_DAEMON_ADDRESS_H

#include <netinet/in.h>
#include <stdbool.h>
#include <sys/socket.h>
#include <sys/un.h>

/* All zeros: none. */
struct kvp_address {
	union {
		struct sockaddr any;
		struct sockaddr_un local;
		struct sockaddr_in v4;
		struct sockaddr_in6 v6;
	};
	socklen_t len_bytes;
};

struct kvp_address_text {
	char text[sizeof(struct sockaddr_un)];
};

/* HOST:PORT, [IPv6]:PORT, :PORT and PORT are for TCP. All else is a path. */
bool kvp_address_is_path(const char *text);

/* Looks a host's name up. Without a host it is 127.0.0.1. */
int kvp_address_parse(const char *text, struct kvp_address *out);
int kvp_address_of_path(const char *path, struct kvp_address *out);

static inline bool kvp_address_is_unix(const struct kvp_address *address)
{
	return address->any.sa_family == AF_UNIX;
}

/* Whether another machine might reach it. */
bool kvp_address_is_public(const struct kvp_address *address);

struct kvp_address_text kvp_address_format(const struct kvp_address *address);

#endif
