/* outbox.h - a bounded queue of keys, and the thread that uploads their blocks. */
#ifndef KVP_DAEMON_REMOTE_OUTBOX_H
#define KVP_DAEMON_REMOTE_OUTBOX_H

#include "daemon/remote/spaces.h"

struct kvp_remote;
struct kvp_outbox;

int kvp_outbox_start(struct kvp_remote *remote, struct kvp_outbox **out);

/* Drops what is queued. NULL is ignored. */
void kvp_outbox_stop(struct kvp_outbox *outbox);

/* Queues the items that were put, as far as there is room. Never waits. */
void kvp_outbox_add(struct kvp_outbox *outbox, struct kvp_shared_space *space,
		    const struct kvp_block_batch *batch);

/* Waits for what is queued now, but not beyond @deadline_ns. */
void kvp_outbox_flush(struct kvp_outbox *outbox, uint64_t deadline_ns);

/* Waits for the blocks of @space that may have been read from the pager, and not yet sent. */
void kvp_outbox_await_round(struct kvp_outbox *outbox, const struct kvp_shared_space *space);

uint64_t kvp_outbox_nr_pending(struct kvp_outbox *outbox);

#endif
