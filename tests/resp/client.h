/* client.h - the RESP suite's cases, and a client that shows replies as they were sent. */
#ifndef KVP_TESTS_RESP_CLIENT_H
#define KVP_TESTS_RESP_CLIENT_H

#include <sys/socket.h>

#include "tests/daemon/common.h"

#define RESP_OK "+OK\r\n"
#define RESP_NIL "$-1\r\n"
#define RESP_DISK "--ram 16M --disk DISK --disk-size 128M"

void resp_add_command_tests(Suite *suite);
void resp_add_parser_tests(Suite *suite);
void resp_add_storage_tests(Suite *suite);
void resp_add_pressure_tests(Suite *suite);
void resp_add_tenant_tests(Suite *suite);
void resp_add_program_tests(Suite *suite);
void resp_add_oracle_tests(Suite *suite);

struct resp_client {
	int fd;
	FILE *in;
	char *reply; /* the latest, with a NUL after it */
	size_t reply_bytes;
};

struct resp_client *resp_adopt(int fd);
/* To the daemon's unix socket. It logs in if @password is not NULL. */
struct resp_client *resp_open(const char *password);
/* Starts the daemon first. */
struct resp_client *resp_start(const char *flags);
void resp_close(struct resp_client *client);

void resp_write(struct resp_client *client, const void *bytes, size_t len_bytes);
void resp_write_text(struct resp_client *client, const char *text);
/* Splits @command at spaces, and sends it as an array. */
void resp_send(struct resp_client *client, const char *command);

/* Reads one whole reply. It is empty at the connection's end. */
const char *resp_read(struct resp_client *client);
/* The next reply begins with @start. */
void resp_expect(struct resp_client *client, const char *start);
void resp_expect_end(struct resp_client *client);
void resp_ask(struct resp_client *client, const char *command, const char *start);
int64_t resp_number(struct resp_client *client, const char *command);
/* A figure of INFO. */
uint64_t resp_info(struct resp_client *client, const char *name);

/* Returns once the daemon has read all that was written, or has hung up. */
void resp_await_read(const struct resp_client *client);

/* A value's bytes depend on its key, its length and its stamp. */
struct resp_value {
	uint32_t key; /* which is "k" and this number */
	uint32_t len_bytes;
	uint32_t stamp;
};

/* The caller frees them. */
char *resp_value_bytes(struct resp_value value);
/* With an expiry unless @ttl_ms is 0. */
void resp_send_set(struct resp_client *client, struct resp_value value, uint32_t ttl_ms);
void resp_set(struct resp_client *client, struct resp_value value);
void resp_send_get(struct resp_client *client, uint32_t key);
/* False for a nil. Both fail the test at any other value. */
bool resp_read_value(struct resp_client *client, struct resp_value value);
bool resp_get(struct resp_client *client, struct resp_value value);

/* Sets and reads new keys, from @first_key on, that have @len_bytes in all. */
void resp_flood(struct resp_client *client, uint32_t first_key, uint64_t len_bytes);

#endif
