/* address.h - where a daemon listens, and what a client tells it of itself. */
#ifndef KVP_PAGER_CLIENT_ADDRESS_H
#define KVP_PAGER_CLIENT_ADDRESS_H

#include <stdbool.h>
#include <stdint.h>

struct kvp_address {
	char *path; /* absolute */
	bool is_default;
	char *password; /* or NULL */
	uint64_t deadline_ns;
	uint8_t client_id[16];
};

/* The arguments are as in kvp_config. */
int kvp_address_init(struct kvp_address *address, const char *socket, const char *password,
		     uint64_t deadline_ns);
void kvp_address_destroy(struct kvp_address *address);

/*
 * Connects without waiting, and checks who listens. -EAGAIN if the daemon's backlog is full,
 * and -EACCES if either end may not talk to the other.
 */
int kvp_address_dial(const struct kvp_address *address, int *fd);

/* Of the socket's file, or 0. No other file gets that number while its listener lives. */
uint64_t kvp_address_inode(const struct kvp_address *address);

#endif
