/* upload.h - copy blocks from the pager to the servers that lack them. */
#ifndef KVP_DAEMON_REMOTE_UPLOAD_H
#define KVP_DAEMON_REMOTE_UPLOAD_H

#include "daemon/remote/courier.h"
#include "daemon/remote/spaces.h"

/* For up to KVP_ROUND_BLOCKS. Each is counted as written or declined, unless it was there. */
void kvp_upload(struct kvp_courier *courier, struct kvp_shared_space *space,
		const struct kvp_bytes *names, uint32_t count);

#endif
