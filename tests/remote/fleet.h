/* fleet.h - machines, each a daemon with a client, that share some servers. */
#ifndef KVP_TESTS_REMOTE_FLEET_H
#define KVP_TESTS_REMOTE_FLEET_H

#include "tests/daemon/common.h"
#include "tests/native/fixture.h"
#include "tests/support/redis.h"

#define NR_SERVERS 3
#define BLOCK_BYTES (4 * KIB)
#define NR_BLOCKS 64
/* KEYS patterns. */
#define BLOCK_KEYS "kvp1:*:b:*"
#define MARKER_KEYS "kvp1:*:m:*"
/* For tests that wait for the timeout to pass. They repeat whatever must succeed. */
#define BRIEF_TIMEOUT "--remote-timeout 200ms"

void add_remote_sharing_tests(TCase *tcase);
void add_remote_damage_tests(TCase *tcase);
void add_remote_outage_tests(TCase *tcase);
void add_remote_login_tests(TCase *tcase);
void add_remote_invalidation_tests(TCase *tcase);
void add_remote_cluster_tests(TCase *tcase);
void add_remote_url_tests(TCase *tcase);

struct machine {
	struct test_daemon daemon;
	char flags[1024];
	struct attached client;
	struct kvp_namespace *space; /* the client's */
};

/* Those that a test has prepared are finished for it, as are its machines. */
extern struct test_redis servers[NR_SERVERS];
#define server (&servers[0])

void server_start(const char *flags);

/* Prepared only. */
struct machine *machine_create(const char *config);

/*
 * With 64 MiB and a timeout that never passes, unless @flags say otherwise. A @url of NULL is
 * the first server's port.
 */
struct machine *machine_start(const char *url, const char *flags);
void machine_boot(struct machine *machine, const char *url, const char *flags);
void machine_stop(struct machine *machine, int signal);
/* After a stop, with the same flags and disk. */
void machine_resume(struct machine *machine);

/* Of its only tenant. */
uint64_t figure(const struct machine *machine, const char *key);
void await_nodes_up(const struct machine *machine, uint32_t nr_nodes);

/* Puts a chain of NR_BLOCKS from @first_key, and flushes. */
void publish(const struct machine *machine, uint64_t first_key, uint32_t version);
/* Counts the hits among them, and fails at a wrong byte. Peeking leaves the daemon without them. */
uint32_t fetch(const struct machine *machine, uint64_t first_key, uint32_t version);
uint32_t peek(const struct machine *machine, uint64_t first_key, uint32_t version);
uint32_t probe(const struct machine *machine, uint64_t first_key);

uint32_t count_keys(struct test_redis *redis, const char *pattern);

#endif
