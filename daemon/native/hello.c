/* hello.c - agree on a version, find the client's tenant, and give it its window. */
#include <sodium.h>

#include "daemon/native/session.h"
#include "daemon/secret.h"

_Static_assert(KVP_WIRE_MAX_PASSWORD_BYTES == KVP_MAX_SECRET_BYTES, "both ends have one limit");

/* An admin needs no tenant to ask about the daemon. */
static int log_in(struct kvp_peer *peer, uint32_t role, const struct kvp_bytes *password)
{
	int err;

	if (password->len_bytes)
		return kvp_peer_login(peer, NULL, password);
	err = peer->tenant ? 0 : kvp_peer_login(peer, NULL, NULL);
	return role == KVP_WIRE_ROLE_CONTROL && peer->is_admin ? 0 : err;
}

static int furnish(struct kvp_session *session)
{
	struct kvp_household *household = kvp_session_find_household(session);
	int err;

	if (!household)
		return kvp_fail(-ENOMEM, "the system refused the daemon memory");
	kvp_household_join(household, session);
	err = kvp_session_claim(session, KVP_SESSION_BYTES);
	if (err)
		return err;
	err = kvp_window_open(&session->window, household->tenant);
	if (err) {
		kvp_tenant_uncharge(household->tenant, KVP_SESSION_BYTES);
		return err;
	}
	session->link.own = &session->window.board->daemon;
	session->link.peer = &session->window.board->client;
	session->link.letter = session->window.board->letter;
	return 0;
}

static int send_welcome(struct kvp_session *session)
{
	const struct kvp_household *household = session->household;
	struct kvp_wire_welcome welcome = {
		.version = kvp_min(session->hello.max_version, KVP_WIRE_MAX_VERSION),
		.max_items = KVP_WIRE_MAX_ITEMS,
		.max_probe_items = KVP_WIRE_MAX_PROBE_ITEMS,
		.max_value_bytes = household ? kvp_tenant_value_limit(household->tenant) : 0,
		.file_bytes = household ? KVP_WINDOW_FILE_BYTES : 0,
		.instance = session->instance,
		.nr_failed_flushes = household ? household->nr_failed_flushes : 0,
	};
	struct kvp_wire_header header = kvp_wire_header(KVP_WIRE_WELCOME, sizeof(welcome));
	struct iovec parts[] = { { &header, sizeof(header) }, { &welcome, sizeof(welcome) } };

	/* It may not have waited for the end of its client's earlier epochs. */
	if (session->is_dismissed)
		return kvp_fail(-EPIPE, "the connection was ended");
	kvp_wire_swap_welcome(&welcome);
	return kvp_session_send(session, parts, ARRAY_SIZE(parts),
				household ? session->window.fd : -1);
}

static int answer(struct kvp_session *session, const void *body, uint32_t body_bytes)
{
	struct kvp_bytes password;
	int err = kvp_wire_decode_hello(body, body_bytes, &session->hello, &password);

	if (err == -EPROTO)
		return err;
	kvp_session_begin_turn(session);
	if (!err)
		err = log_in(session->peer, session->hello.role, &password);
	if (!err && session->hello.role == KVP_WIRE_ROLE_CACHE)
		err = furnish(session);
	if (!err)
		return send_welcome(session);
	kvp_session_reply(session, (struct kvp_wire_reply){ .status = err }, NULL);
	return -ECONNREFUSED;
}

int kvp_session_greet(struct kvp_session *session)
{
	char body[KVP_WIRE_MAX_HELLO_BYTES];
	struct kvp_wire_header header;
	int err = kvp_session_await_header(session, &header);

	if (err)
		return err;
	if (header.type != KVP_WIRE_HELLO)
		return kvp_fail(-EPROTO, "the first message is of type %u, and no hello",
				header.type);
	if (header.body_bytes > sizeof(body))
		return kvp_fail(-E2BIG, "a hello of %u bytes is above the limit of %zu",
				header.body_bytes, sizeof(body));
	err = kvp_session_read(session, body, header.body_bytes);
	if (!err)
		err = answer(session, body, header.body_bytes);
	sodium_memzero(body, sizeof(body));
	return err;
}
