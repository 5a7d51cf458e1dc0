/*
 * convoy.h - take a relay's requests to the daemon, in batches of the block interface.
 *
 * Requests for consecutive blocks wait for each other until they fill a share of the relay,
 * or one is awaited. Only the relay's owner calls these. All may sleep.
 */
#ifndef KVP_PAGER_CACHE_CONVOY_H
#define KVP_PAGER_CACHE_CONVOY_H

#include "pager/cache/relay.h"

/*
 * A block's key in the block interface. kvp_chain_keys() gives shorter ones, and no call gives
 * an engine the digest, so the engine's own values have other keys.
 */
struct kvp_block_name {
	char tag[8];
	struct kvp_key key;
};

/* Writes @name, and returns it as bytes. */
static inline struct kvp_bytes kvp_block_name(struct kvp_block_name *name,
					      const struct kvp_key *key)
{
	*name = (struct kvp_block_name){ "kvp:seq", *key };
	return (struct kvp_bytes){ name, sizeof(*name) };
}

/* As in struct kvp_backing. */
void kvp_convoy_submit(struct kvp_relay_slot *slot);
void kvp_convoy_await(struct kvp_relay_slot *slot);
void kvp_convoy_abandon(struct kvp_relay *relay);

#endif
