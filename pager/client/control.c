/* control.c - put an operator's request to a daemon. */
#include <errno.h>

#include "base/error.h"
#include "pager/client/client.h"
#include "pager/client/connection.h"

static int ask(struct kvp_connection *connection, const char *request, char **text)
{
	const struct kvp_bytes body = { request, strlen(request) };
	struct kvp_wire_reply reply;
	int err = kvp_connection_greet(connection, true);

	if (err)
		return err;
	kvp_connection_begin(connection, KVP_ENDLESS_PATIENCE);
	err = kvp_connection_ask(connection, KVP_WIRE_CONTROL, &body, &reply, text);
	connection->was_refused = !err && reply.status;
	return err ? err : reply.status;
}

int kvp_client_control(const char *socket, const char *password, uint64_t deadline_ns,
		       const char *request, char **reply)
{
	struct kvp_connection *connection;
	struct kvp_address address;
	bool was_refused = false;
	int err = kvp_address_init(&address, socket, password, deadline_ns);

	if (err)
		return err;
	err = kvp_connection_dial(&address, KVP_WIRE_ROLE_CONTROL, 0, true, &connection);
	if (!err) {
		err = ask(connection, request, reply);
		was_refused = connection->was_refused;
		kvp_connection_close(connection);
	}
	if (err && !was_refused)
		err = kvp_fail(-ENOTCONN, "the daemon at \"%.200s\": %s", address.path,
			       kvp_error_message());
	kvp_address_destroy(&address);
	return err;
}
