/* rogues.c - clients that are malformed, cut short or slow, beside one that behaves. */
#include <sys/socket.h>

#include "tests/native/fixture.h"

#define VALUE_BYTES (300 * KIB)

struct scene {
	struct test_daemon daemon;
	struct attached client;
	uint32_t nr_descriptors;
};

static void scene_open(struct scene *scene, const char *flags)
{
	launch(&scene->daemon, NULL, flags);
	scene->client = attach(&scene->daemon, NULL, GENEROUS_NS);
	await_condition(!put_one(scene->client.space, 0, 0, 1, VALUE_BYTES));
	scene->nr_descriptors = daemon_nr_descriptors(&scene->daemon);
}

static void scene_close(struct scene *scene)
{
	await_condition(daemon_nr_descriptors(&scene->daemon) <= scene->nr_descriptors);
	await_condition(!get_one(scene->client.space, 0, 0, 1, VALUE_BYTES));
	kvp_pager_close(scene->client.pager);
	daemon_finish(&scene->daemon);
}

/* The daemon's verdict on these bytes, as the first of a connection. */
static int first_words(const struct scene *scene, const void *data, size_t len_bytes)
{
	int fd = dial(scene->daemon.socket), status;

	send_bytes(fd, data, len_bytes);
	shutdown(fd, SHUT_WR);
	status = await_farewell(fd);
	close(fd);
	return status;
}

static int hello_with(const struct scene *scene, struct kvp_wire_hello hello, uint32_t body_bytes)
{
	struct {
		struct kvp_wire_header header;
		struct kvp_wire_hello hello;
		char later_fields[8];
	} message = { kvp_wire_header(KVP_WIRE_HELLO, body_bytes), hello, { 0 } };

	kvp_wire_swap_hello(&message.hello);
	return first_words(scene, &message,
			   kvp_min(sizeof(message.header) + body_bytes, sizeof(message)));
}

#define HELLO(...) ((struct kvp_wire_hello){ __VA_ARGS__ })

START_TEST(test_a_bad_hello_is_told_what_is_wrong)
{
	static const char redis[] = "*1\r\n$4\r\nPING\r\n*1\r\n$4\r\nPING\r\n";
	const struct kvp_wire_header flush = kvp_wire_header(KVP_WIRE_FLUSH, 0);
	struct scene scene;

	scene_open(&scene, "--ram 32M");
	require_error(first_words(&scene, redis, sizeof(redis)), -EPROTO, "native protocol");
	require_error(first_words(&scene, &flush, sizeof(flush)), -EPROTO, "no hello");
	require_error(hello_with(&scene, HELLO(.min_version = 2, .max_version = 3), 8),
		      -EPROTONOSUPPORT, "upgrade the daemon");
	require_error(hello_with(&scene, HELLO(.role = 1), 40), -EPROTONOSUPPORT,
		      "upgrade the client");
	require_error(hello_with(&scene, HELLO(.max_version = 1, .role = 1), 39), -EPROTO,
		      "too short");
	require_error(
		hello_with(&scene, HELLO(.max_version = 1, .role = 1, .password_bytes = ~0u), 48),
		-EPROTO, "too short");
	require_error(hello_with(&scene, HELLO(.max_version = 1, .role = 3), 40), -EPROTO, "role");
	require_error(hello_with(&scene, HELLO(.max_version = 1), UINT32_MAX), -E2BIG, "limit");
	/* A later client that can also speak this version is welcome. */
	require(!hello_with(&scene, HELLO(.min_version = 1, .max_version = 9, .role = 1), 48));
	scene_close(&scene);
}
END_TEST

/* The same after a hello. */
static int later_words(const struct scene *scene, const void *data, size_t len_bytes)
{
	struct raw raw;
	int status;

	raw_open(&raw, &scene->daemon, NULL, NULL, 0);
	send_bytes(raw.connection->link.fd, data, len_bytes);
	shutdown(raw.connection->link.fd, SHUT_WR);
	status = await_farewell(raw.connection->link.fd);
	raw_close(&raw);
	return status;
}

#define require_refused(field, value, err, cause) \
	do { \
		struct raw_request bad = good; \
\
		bad.field = (value); \
		require_error(later_words(&scene, &bad, len_bytes), err, cause); \
	} while (0)

START_TEST(test_a_malformed_request_ends_its_connection_and_does_nothing)
{
	struct raw_request good, twice[2];
	struct scene scene;
	size_t len_bytes;

	scene_open(&scene, "--ram 32M");
	len_bytes = raw_compose(&good, scene.client.space, KVP_BLOCK_DELETE, 0, 1, 0);
	require_refused(header.magic, 0, -EPROTO, "native protocol");
	require_refused(header.type, htole32(99), -EPROTO, "no request");
	require_refused(header.type, htole32(KVP_WIRE_HELLO), -EPROTO, "no request");
	require_refused(header.type, htole32(KVP_WIRE_FLUSH), -EPROTO, "no body");
	require_refused(header.type, htole32(KVP_WIRE_INVALIDATE), -EPROTO, "an invalidation has");
	require_refused(header.type, htole32(KVP_WIRE_CONTROL), -EPROTO, "zero byte");
	require_refused(header, kvp_wire_header(KVP_WIRE_CONTROL, 4097), -E2BIG, "limit of 4096");
	require_refused(header.body_bytes, htole32(3), -EPROTO, "too short");
	require_refused(header.body_bytes, UINT32_MAX, -EPROTO, "does not hold");
	require_refused(blocks.op, htole32(5), -EPROTO, "operation");
	require_refused(blocks.op, htole32(KVP_BLOCK_PUT), -EPROTO, "empty value");
	require_refused(blocks.flags, htole32(8), -EPROTO, "flags");
	require_refused(blocks.has_parent, htole32(1), -EPROTO, "no chain");
	require_refused(blocks.nr_items, htole32(257), -E2BIG, "limit of 256");
	require_refused(blocks.space.id.digest[3], ~good.blocks.space.id.digest[3], -EPROTO,
			"does not belong");
	for (size_t cut_bytes = 1; cut_bytes < len_bytes; cut_bytes += 27)
		require(!later_words(&scene, &good, cut_bytes));
	for (size_t i = 0; i < 2; i++)
		raw_compose(&twice[i], scene.client.space, KVP_BLOCK_PUT, 0, 4, 100);
	require_error(later_words(&scene, twice, sizeof(twice)), -EPROTO, "before the last");
	require(probe_one(scene.client.space, 0) == VALUE_BYTES);
	scene_close(&scene);
}
END_TEST

/* Stalls in a header, a body, a put and a get. Returns the socket. */
static int stall(struct raw *raw, const struct scene *scene, int where)
{
	struct raw_request request;
	size_t len_bytes =
		raw_compose(&request, scene->client.space,
			    where == 2 ? KVP_BLOCK_PUT : KVP_BLOCK_GET, 0, 1, VALUE_BYTES);

	raw_open(raw, &scene->daemon, NULL, NULL, 0);
	send_bytes(raw->connection->link.fd, &request,
		   where == 0 ? 5 :
		   where == 1 ? 50 :
				len_bytes);
	if (where >= 2)
		require(raw_note(raw).len_bytes == VALUE_BYTES);
	return raw->connection->link.fd;
}

/* They would stall for longer than the test may take. They do not hold up the daemon's end either.
 */
START_TEST(test_stalled_clients_delay_no_other)
{
	struct scene scene;
	struct raw raws[4];

	scene_open(&scene, "--ram 32M --stall-timeout 1000");
	for (int where = 0; where < 4; where++)
		stall(&raws[where], &scene, where);
	put_range(scene.client.space, 0, 0, 200, 2, VALUE_BYTES);
	require(!put_one(scene.client.space, 0, 0, 3, 100) &&
		!get_one(scene.client.space, 0, 0, 3, 100));
	require_ok(kvp_namespace_invalidate(scene.client.space));
	kvp_pager_close(scene.client.pager);
	daemon_finish(&scene.daemon);
	for (int where = 0; where < 4; where++)
		raw_close(&raws[where]);
}
END_TEST

START_TEST(test_a_stalled_client_is_dropped_and_an_idle_one_is_not)
{
	struct raw raws[4], idle;
	struct scene scene;

	scene_open(&scene, "--ram 32M --stall-timeout 0.5");
	raw_open(&idle, &scene.daemon, NULL, NULL, 0);
	for (int where = 0; where < 4; where++)
		stall(&raws[where], &scene, where);
	for (int where = 0; where < 4; where++) {
		require_error(await_farewell(raws[where].connection->link.fd), -ETIMEDOUT,
			      "stalled");
		raw_close(&raws[where]);
	}
	raw_ask(&idle, scene.client.space, KVP_BLOCK_PROBE, 0, 1, 0);
	require(raw_note(&idle).len_bytes == VALUE_BYTES);
	raw_close(&idle);
	scene_close(&scene);
}
END_TEST

/* It changes a request's bytes, and writes all over the board. Its keys are not the client's. */
START_TEST(test_random_damage_to_requests_and_the_board_harms_nobody_else)
{
	uint64_t random = test_seed(0);
	struct kvp_namespace *space;
	struct scene scene;

	scene_open(&scene, "--ram 64M");
	space = attached_space(&scene.client, 1);
	put_range(space, 0, 100, 4, 1, 5000);
	for (int round = 0; round < (getenv("KVP_TEST_LONG") ? 20000 : 60); round++) {
		struct raw_request request;
		size_t len_bytes = raw_compose(&request, space, 1 + kvp_random_below(&random, 3),
					       100, 4, 1 + kvp_random_below(&random, 200000));
		_Atomic uint64_t *words;
		struct raw raw;

		raw_open(&raw, &scene.daemon, NULL, NULL, 0);
		words = (void *)raw.connection->board;
		((uint8_t *)&request)[kvp_random_below(&random, len_bytes)] ^= kvp_random(&random);
		send_bytes(raw.connection->link.fd, &request, len_bytes);
		for (int i = 0; i < 2000; i++)
			words[kvp_random_below(&random, 48)] =
				kvp_random(&random) >> kvp_random_below(&random, 64);
		shutdown(raw.connection->link.fd, SHUT_WR);
		await_farewell(raw.connection->link.fd);
		raw_close(&raw);
	}
	scene_close(&scene);
}
END_TEST

void add_native_rogue_tests(TCase *tcase)
{
	tcase_add_test(tcase, test_a_bad_hello_is_told_what_is_wrong);
	tcase_add_test(tcase, test_a_malformed_request_ends_its_connection_and_does_nothing);
	tcase_add_test(tcase, test_stalled_clients_delay_no_other);
	tcase_add_test(tcase, test_a_stalled_client_is_dropped_and_an_idle_one_is_not);
	tcase_add_test(tcase, test_random_damage_to_requests_and_the_board_harms_nobody_else);
}
