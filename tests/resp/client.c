/* client.c - speak RESP to the daemon under test. */
#include "tests/resp/client.h"

#include <linux/sockios.h>
#include <sys/ioctl.h>

#define FLOOD_VALUE_BYTES (256 * KIB)

struct resp_client *resp_adopt(int fd)
{
	struct resp_client *client = test_alloc(1, sizeof(*client));

	client->fd = fd;
	client->in = fdopen(fd, "r");
	require(client->in);
	return client;
}

struct resp_client *resp_open(const char *password)
{
	struct resp_client *client = resp_adopt(ops_connect(ops.resp));

	if (password)
		resp_ask(client, ops_format("AUTH %s", password), RESP_OK);
	return client;
}

struct resp_client *resp_start(const char *flags)
{
	daemon_start(&ops, flags);
	return resp_open(NULL);
}

void resp_close(struct resp_client *client)
{
	fclose(client->in);
	free(client->reply);
	free(client);
}

/* A daemon that has hung up shows in the next reply. */
void resp_write(struct resp_client *client, const void *bytes, size_t len_bytes)
{
	ssize_t sent = send(client->fd, bytes, len_bytes, MSG_NOSIGNAL);

	for (size_t done = sent; sent > 0 && done < len_bytes; done += sent)
		sent = send(client->fd, (const char *)bytes + done, len_bytes - done, MSG_NOSIGNAL);
}

void resp_write_text(struct resp_client *client, const char *text)
{
	resp_write(client, text, strlen(text));
}

void resp_send(struct resp_client *client, const char *command)
{
	size_t nr_words = 1, len_bytes;
	char *text;
	FILE *out = open_memstream(&text, &len_bytes);

	require(out);
	for (const char *at = command; *at; at++)
		nr_words += *at == ' ';
	fprintf(out, "*%zu\r\n", nr_words);
	for (const char *at = command; nr_words--; at += strcspn(at, " ") + 1)
		fprintf(out, "$%zu\r\n%.*s\r\n", strcspn(at, " "), (int)strcspn(at, " "), at);
	fclose(out);
	resp_write(client, text, len_bytes);
	free(text);
}

static char *extend(struct resp_client *client, size_t len_bytes)
{
	client->reply = realloc(client->reply, client->reply_bytes + len_bytes + 1);
	require(client->reply);
	client->reply_bytes += len_bytes;
	client->reply[client->reply_bytes] = '\0';
	return client->reply + client->reply_bytes - len_bytes;
}

const char *resp_read(struct resp_client *client)
{
	char line[1024];

	client->reply_bytes = 0;
	extend(client, 0);
	for (long nr_left = 1; nr_left && fgets(line, sizeof(line), client->in); nr_left--) {
		long count = strtol(line + 1, NULL, 10);

		memcpy(extend(client, strlen(line)), line, strlen(line) + 1);
		if (*line == '$' && count >= 0)
			require(fread(extend(client, count + 2), count + 2, 1, client->in) == 1);
		else if (*line == '*' || *line == '%')
			nr_left += *line == '%' ? 2 * count : count;
	}
	return client->reply;
}

static void check(struct resp_client *client, const char *command, const char *start)
{
	require_msg(!strncmp(resp_read(client), start, strlen(start)),
		    "%.80s gave \"%.300s\", not \"%s\"", command, client->reply, start);
}

void resp_expect(struct resp_client *client, const char *start)
{
	check(client, "a command", start);
}

void resp_expect_end(struct resp_client *client)
{
	require_msg(!*resp_read(client), "it went on with \"%.300s\"", client->reply);
}

void resp_ask(struct resp_client *client, const char *command, const char *start)
{
	resp_send(client, command);
	check(client, command, start);
}

int64_t resp_number(struct resp_client *client, const char *command)
{
	resp_ask(client, command, ":");
	return strtoll(client->reply + 1, NULL, 10);
}

uint64_t resp_info(struct resp_client *client, const char *name)
{
	const char *line;

	resp_ask(client, "INFO", "$");
	line = strstr(client->reply, ops_format("\n%s:", name));
	require_msg(line, "INFO has no %s", name);
	return strtoull(line + strlen(name) + 2, NULL, 10);
}

void resp_await_read(const struct resp_client *client)
{
	int unread_bytes;

	while (!ioctl(client->fd, SIOCOUTQ, &unread_bytes) && unread_bytes)
		usleep(20);
}

/* Watching these bytes would be most of a sanitizer's time. */
__attribute__((no_sanitize("address", "thread", "undefined"))) char *
resp_value_bytes(struct resp_value value)
{
	uint64_t word =
		kvp_mix64(kvp_mix64((uint64_t)value.key << 32 | value.stamp) + value.len_bytes);
	uint64_t *words = malloc(value.len_bytes + sizeof(word));

	require(words);
	for (size_t i = 0; i <= value.len_bytes / sizeof(word); i++)
		words[i] = word += UINT64_C(0x9e3779b97f4a7c15);
	return (char *)words;
}

void resp_send_set(struct resp_client *client, struct resp_value value, uint32_t ttl_ms)
{
	char *bytes = resp_value_bytes(value), word[16], text[96];
	int len = sprintf(word, "k%u", value.key);

	resp_write(client, text,
		   sprintf(text, "*%d\r\n$3\r\nSET\r\n$%d\r\n%s\r\n$%u\r\n", ttl_ms ? 5 : 3, len,
			   word, value.len_bytes));
	resp_write(client, bytes, value.len_bytes);
	len = sprintf(word, "%u", ttl_ms);
	sprintf(text, "\r\n$2\r\nPX\r\n$%d\r\n%s\r\n", len, word);
	resp_write(client, text, ttl_ms ? strlen(text) : 2);
	free(bytes);
}

void resp_set(struct resp_client *client, struct resp_value value)
{
	resp_send_set(client, value, 0);
	check(client, "SET", RESP_OK);
}

void resp_send_get(struct resp_client *client, uint32_t key)
{
	char command[24];

	sprintf(command, "GET k%u", key);
	resp_send(client, command);
}

bool resp_read_value(struct resp_client *client, struct resp_value value)
{
	char head[24], *bytes;
	size_t head_bytes = sprintf(head, "$%u\r\n", value.len_bytes);

	if (!strcmp(resp_read(client), RESP_NIL))
		return false;
	bytes = resp_value_bytes(value);
	require_msg(!strncmp(client->reply, head, head_bytes) &&
			    !memcmp(client->reply + head_bytes, bytes, value.len_bytes) &&
			    !strcmp(client->reply + head_bytes + value.len_bytes, "\r\n"),
		    "k%u is not the %u bytes of stamp %u; the reply begins \"%.*s\"", value.key,
		    value.len_bytes, value.stamp, (int)strcspn(client->reply, "\r"), client->reply);
	free(bytes);
	return true;
}

bool resp_get(struct resp_client *client, struct resp_value value)
{
	resp_send_get(client, value.key);
	return resp_read_value(client, value);
}

void resp_flood(struct resp_client *client, uint32_t first_key, uint64_t len_bytes)
{
	for (uint32_t i = 0; i < len_bytes / FLOOD_VALUE_BYTES; i++) {
		const struct resp_value value = { first_key + i, FLOOD_VALUE_BYTES, 0 };

		resp_set(client, value);
		resp_get(client, value);
	}
}
