/* Lets kvpagerd link while its parts are being written. */
#include <errno.h>

#include "base/error.h"
#include "daemon/control.h"
#pragma GCC diagnostic ignored "-Wunused-parameter"
#define WEAK __attribute__((weak))
WEAK const struct kvp_server_ops kvp_native_server, kvp_resp_server;
WEAK int main(void) { return 1; }
WEAK int kvp_peer_login(struct kvp_peer *p, const struct kvp_bytes *u, const struct kvp_bytes *w) { return -ENOSYS; }
WEAK void kvp_peer_blame(struct kvp_peer *p, enum kvp_offence o) {}
WEAK void kvp_peer_end(struct kvp_peer *p) {}
WEAK int kvp_control(struct kvp_peer *p, const char *q, char **r) { return -ENOSYS; }
WEAK int kvp_remote_check_url(const char *u) { return 0; }
WEAK int kvp_remote_open(const struct kvp_remote_config *c, struct kvp_tenant *t, struct kvp_remote **o) { return kvp_fail(-ENOSYS, "not yet"); }
WEAK void kvp_remote_close(struct kvp_remote *r) {}
WEAK bool kvp_remote_follow(struct kvp_remote *r, struct kvp_block_batch *b) { return false; }
WEAK void kvp_remote_flush(struct kvp_remote *r) {}
WEAK int kvp_remote_invalidate(struct kvp_remote *r, struct kvp_namespace *s) { return 0; }
WEAK void kvp_remote_stats(struct kvp_remote *r, struct kvp_remote_stats *o) {}
