/* address.c - an address to listen at reads the same when it is printed. It is only parsed. */
#include "daemon/address.h"

#include "tests/fuzz/harness/fuzz.h"

static void run(struct input input)
{
	char *text = take_text(&input);
	struct kvp_address address, again;
	int err = kvp_address_parse(text, &address);

	require_cause(err);
	if (!err) {
		require(kvp_address_is_unix(&address) == kvp_address_is_path(text));
		require(!kvp_address_is_unix(&address) || !kvp_address_is_public(&address));
		require_ok(kvp_address_parse(kvp_address_format(&address).text, &again));
		require(again.len_bytes == address.len_bytes &&
			!memcmp(&again.local, &address.local, address.len_bytes));
	}
	free(text);
}

const struct target address_target = {
	.name = "address",
	.quick_runs = 3000,
	.max_bytes = 1200,
	.seeds = TEXTS("6379", "*:1", ":80", "127.0.0.1:65535", "[::1]:9477", "[::ffff:1.2.3.4]:1",
		       "run/kv.sock", "localhost", "http://a.invalid:80/"),
	.run = run,
};
