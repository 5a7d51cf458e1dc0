/* address.c - read and write socket addresses. libevent's parser takes no names and no port 0. */
#include "daemon/address.h"

#include <arpa/inet.h>
#include <errno.h>
#include <netdb.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/error.h"

static bool is_number(const char *text)
{
	return *text && !text[strspn(text, "0123456789")];
}

/* A host without its port is more likely a slip than the name of a socket. */
bool kvp_address_is_path(const char *text)
{
	if (strchr(text, '/'))
		return !strstr(text, "://");
	return !strchr(text, ':') && text[strspn(text, "0123456789.")] &&
	       strcmp(text, "localhost") != 0;
}

int kvp_address_of_path(const char *path, struct kvp_address *out)
{
	size_t len = strlen(path);

	if (len >= sizeof(out->local.sun_path))
		return kvp_fail(-ENAMETOOLONG,
				"the path \"%.300s\" has %zu bytes, and a socket's may have %zu",
				path, len, sizeof(out->local.sun_path) - 1);
	*out = (struct kvp_address){ .local.sun_family = AF_UNIX, .len_bytes = sizeof(out->local) };
	memcpy(out->local.sun_path, path, len);
	return 0;
}

/* Of a name's addresses it takes IPv4's, which every client tries. */
static int look_up(const char *host, const char *port, struct kvp_address *out)
{
	const struct addrinfo hints = { .ai_socktype = SOCK_STREAM, .ai_flags = AI_NUMERICSERV };
	struct addrinfo *found, *best;
	int result = getaddrinfo(host, port, &hints, &found);

	if (result)
		return kvp_fail(-EINVAL, "cannot find the host \"%.256s\": %s", host,
				gai_strerror(result));
	best = found;
	while (best->ai_family != AF_INET && best->ai_next)
		best = best->ai_next;
	*out = (struct kvp_address){ .len_bytes = best->ai_addrlen };
	memcpy(&out->v6, best->ai_addr, best->ai_addrlen);
	freeaddrinfo(found);
	return 0;
}

int kvp_address_parse(const char *text, struct kvp_address *out)
{
	const char *colon = strrchr(text, ':'), *port = colon ? colon + 1 : text;
	int len = colon ? (int)(colon - text) : 0;
	bool bracketed = len >= 2 && text[0] == '[' && text[len - 1] == ']';
	char host[NI_MAXHOST];

	if (kvp_address_is_path(text))
		return kvp_address_of_path(text, out);
	if (!is_number(port) || strtoull(port, NULL, 10) > UINT16_MAX || strchr(text, '/') ||
	    (!bracketed && memchr(text, ':', len)))
		return kvp_fail(-EINVAL, "expected a path, HOST:PORT or [IPv6]:PORT, with a port "
					 "up to 65535");
	snprintf(host, sizeof(host), "%.*s", len - 2 * bracketed, text + bracketed);
	/* To Redis that means every address, and to getaddrinfo() loopback. */
	if (!strcmp(host, "*"))
		return kvp_fail(-EINVAL, "for every address write 0.0.0.0 or [::], not *");
	return look_up(*host ? host : "127.0.0.1", port, out);
}

bool kvp_address_is_public(const struct kvp_address *address)
{
	if (address->any.sa_family == AF_INET)
		return ntohl(address->v4.sin_addr.s_addr) >> 24 != IN_LOOPBACKNET;
	return address->any.sa_family == AF_INET6 && !IN6_IS_ADDR_LOOPBACK(&address->v6.sin6_addr);
}

struct kvp_address_text kvp_address_format(const struct kvp_address *address)
{
	struct kvp_address_text out = { "" };
	char host[INET6_ADDRSTRLEN];

	if (kvp_address_is_unix(address))
		snprintf(out.text, sizeof(out.text), "%s", address->local.sun_path);
	else if (address->any.sa_family == AF_INET)
		snprintf(out.text, sizeof(out.text), "%s:%u",
			 inet_ntop(AF_INET, &address->v4.sin_addr, host, sizeof(host)),
			 ntohs(address->v4.sin_port));
	else if (address->any.sa_family == AF_INET6)
		snprintf(out.text, sizeof(out.text), "[%s]:%u",
			 inet_ntop(AF_INET6, &address->v6.sin6_addr, host, sizeof(host)),
			 ntohs(address->v6.sin6_port));
	return out;
}
