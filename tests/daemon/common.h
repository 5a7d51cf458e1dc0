/* common.h - the daemon suite's cases, and the clients that they use. */
#ifndef KVP_TESTS_DAEMON_COMMON_H
#define KVP_TESTS_DAEMON_COMMON_H

#include <signal.h>
#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>

#include "pager/kvpager.h"
#include "tests/support/daemon.h"
#include "tests/support/test.h"
#include "tests/tools/child.h"

#define OPS_BLOCK_BYTES (64 * KIB)
#define OPS_TWO_TENANTS "[tenant a]\npassword = pa\n[tenant b]\npassword = pb\n"

void ops_add_settings_tests(Suite *suite);
void ops_add_socket_tests(Suite *suite);
void ops_add_tenant_tests(Suite *suite);
void ops_add_limit_tests(Suite *suite);
void ops_add_change_tests(Suite *suite);
void ops_add_metrics_tests(Suite *suite);
void ops_add_manual_tests(Suite *suite);

/* Each test has this one, prepared without a file, and finished for it. */
extern struct test_daemon ops;
TCase *ops_case(Suite *suite, const char *name);

/* Whether @program is installed, or the tests run as root. If not, @nr_tests are skipped. */
bool ops_has_program(const char *program, int nr_tests);
bool ops_is_root(int nr_tests);

/* Valid for the next seven calls. */
__attribute__((format(printf, 1, 2))) const char *ops_format(const char *format, ...);

void ops_configure(const char *text);
/* Runs the daemon to its end, which must have @status and log @text. */
void ops_run(const char *flags, int status, const char *text);
void ops_reload(const char *config, const char *awaited);
void ops_shell(const char *command);

/* From now on, new connections are @uid's. */
void ops_become(uid_t uid);

/* Through the native protocol. Block n's bytes depend on n and @stamp. */
struct ops_client {
	struct kvp_pager *pager;
	struct kvp_namespace *space;
};

struct ops_client ops_open(const char *password);
void ops_close(struct ops_client client);
void ops_put(struct ops_client client, uint32_t first, uint32_t count, uint32_t stamp);
/* Counts the hits, and fails at a wrong byte. */
uint32_t ops_get(struct ops_client client, uint32_t first, uint32_t count, uint32_t stamp);
/* The same on a connection of their own. The first flushes. */
void ops_stock(const char *password, uint32_t count, uint32_t stamp);
uint32_t ops_count(const char *password, uint32_t count, uint32_t stamp);

/* The error of a control request, whose answer is dropped. */
int ops_ask(const char *password, const char *request);
/* One figure of @tenant, as the admin sees it. */
uint64_t ops_figure(const char *tenant, const char *key);

int ops_connect(const char *path);
/* To the port that the log gives for @service. */
int ops_connect_tcp(const char *service);
/* Sends @request, and returns the reply up to @end, or to the connection's end. Static. */
const char *ops_exchange(int fd, const char *request, const char *end);
/* @headers end with CRLF. */
const char *ops_http(const char *path, const char *headers);
/* The value of the line that begins with @sample. */
double ops_metric(const char *sample);

#endif
