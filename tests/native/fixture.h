/* fixture.h - pagers that are attached to a daemon, and clients that speak for themselves. */
#ifndef KVP_TESTS_NATIVE_FIXTURE_H
#define KVP_TESTS_NATIVE_FIXTURE_H

#include <signal.h>
#include <unistd.h>

#include "pager/client/client.h"
#include "pager/client/connection.h"
#include "tests/blocks/client.h"
#include "tests/support/daemon.h"

#define MS UINT64_C(1000000)
/* For tests that expect hits, however loaded the machine is. */
#define GENEROUS_NS (120000 * MS)
/* For tests that wait for it to pass. They repeat whatever must succeed. */
#define BRIEF_NS (100 * MS)

#define await_condition(condition) \
	while (!(condition)) \
	usleep(1000)

void add_native_block_tests(TCase *tcase);
void add_native_memory_tests(TCase *tcase);
void add_native_outage_tests(TCase *tcase);
void add_native_tenant_tests(TCase *tcase);
void add_native_rogue_tests(TCase *tcase);
void add_native_liar_tests(TCase *tcase);
void add_native_wire_tests(TCase *tcase);

struct attached {
	struct kvp_pager *pager;
	struct kvp_namespace *space;
};

struct kvp_config attach_config(const char *socket, const char *password, uint64_t deadline_ns);
struct attached attach_with(const struct kvp_config *config);
struct attached attach(const struct test_daemon *daemon, const char *password,
		       uint64_t deadline_ns);
struct kvp_namespace *attached_space(const struct attached *attached, uint32_t number);
struct kvp_stats attached_stats(const struct attached *attached);

/* Prepares and starts it. */
void launch(struct test_daemon *daemon, const char *config, const char *flags);

/* Of its shared files: how many there are, and the pages that they have. */
uint32_t nr_windows(const struct test_daemon *daemon);
uint64_t window_bytes(const struct test_daemon *daemon);

/* A connection that does only what the test tells it to. */
struct raw {
	struct kvp_address address;
	struct kvp_connection *connection;
	uint64_t nr_seen; /* notes */
};

/* With @twin, it has that one's client id. */
void raw_open(struct raw *raw, const struct test_daemon *daemon, const char *password,
	      const struct raw *twin, uint64_t epoch);
void raw_close(struct raw *raw);

struct raw_request {
	struct kvp_wire_header header;
	struct kvp_wire_blocks blocks;
	struct kvp_wire_item items[4];
};

/* About consecutive keys, as tests/blocks/client.h names them. Returns its length. */
size_t raw_compose(struct raw_request *request, const struct kvp_namespace *space,
		   enum kvp_block_op op, uint64_t first_key, uint32_t nr_items, uint64_t len_bytes);
void raw_ask(struct raw *raw, const struct kvp_namespace *space, enum kvp_block_op op,
	     uint64_t first_key, uint32_t nr_items, uint64_t len_bytes);

/* Waits for the next note, but does not tell the daemon that it is done with it. */
struct kvp_wire_note raw_note(struct raw *raw);

/* A blocking socket that has said nothing. */
int dial(const char *socket);
void send_bytes(int fd, const void *data, size_t len_bytes);

/* Reads until the daemon closes @fd. Returns the last reply's status, or 0, and sets its text. */
int await_farewell(int fd);

#endif
