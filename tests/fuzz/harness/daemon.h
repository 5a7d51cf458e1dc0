/* daemon.h - a real daemon inside the fuzzer's process, on unix sockets in a folder of its own. */
#ifndef KVP_TESTS_FUZZ_HARNESS_DAEMON_H
#define KVP_TESTS_FUZZ_HARNESS_DAEMON_H

#include "daemon/daemon.h"
#include "tests/fuzz/harness/fuzz.h"

/* Tenant "a" is this user's, and has the password "pa" too. Tenant "b" has "pb". */
#define NR_TENANTS 2
#define METRICS_PASSWORD "scrape"

/* It is stopped at the process's exit. */
struct kvp_daemon *daemon_start(void);

/* Gives a peer, and in *@fd the client's end. A stranger has no credentials, as over TCP. */
struct kvp_peer *daemon_admit(struct kvp_daemon *daemon, enum kvp_protocol protocol,
			      bool is_stranger, int *fd);

#endif
