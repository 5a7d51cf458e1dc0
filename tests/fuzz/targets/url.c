/* url.c - a remote URL reads the same when it is written out again. It is only parsed. */
#include "daemon/remote/url.h"

#include "tests/fuzz/harness/fuzz.h"

static void escape(FILE *out, const char *bytes, size_t len_bytes)
{
	for (size_t i = 0; i < len_bytes; i++)
		fprintf(out, "%%%02x", (uint8_t)bytes[i]);
}

static void write_url(FILE *out, const struct kvp_url *url)
{
	fputs(url->seeds->port ? "redis://" : "unix://", out);
	for (const struct kvp_node_name *seed = url->seeds; seed < url->seeds + url->nr_seeds;
	     seed++) {
		fputs(seed > url->seeds ? ",[" : seed->port ? "[" : "", out);
		escape(out, seed->host, strlen(seed->host));
		if (seed->port)
			fprintf(out, "]:%u", seed->port);
	}
	fprintf(out, "?db=%u&user=", url->database);
	escape(out, url->user.data, url->user.len_bytes);
	fputs("&password=", out);
	escape(out, url->password.data, url->password.len_bytes);
	fflush(out);
}

static bool is_same(const struct kvp_credential *a, const struct kvp_credential *b)
{
	return a->len_bytes == b->len_bytes && !memcmp(a->data, b->data, a->len_bytes);
}

static void run(struct input input)
{
	char *text = take_text(&input);
	struct kvp_url url, again;
	struct stream written;
	int err = kvp_url_parse(text, &url);

	free(text);
	if (err) {
		require(strstr(kvp_error_message(), "the remote URL"));
		require(!strstr(kvp_error_message(), "s3cret"));
		return;
	}
	require(url.nr_seeds >= 1 && url.nr_seeds <= (url.seeds->port ? KVP_MAX_SEEDS : 1));
	stream_open(&written);
	write_url(written.out, &url);
	require_ok(kvp_url_parse(written.bytes, &again));
	stream_close(&written);
	require(again.nr_seeds == url.nr_seeds && again.database == url.database);
	require(!memcmp(again.seeds, url.seeds, sizeof(url.seeds)));
	require(is_same(&again.user, &url.user) && is_same(&again.password, &url.password));
}

const struct target url_target = {
	.name = "url",
	.quick_runs = 5000,
	.max_bytes = 1500,
	.seeds = TEXTS("redis://me:s3cret@a.invalid:7000, valkey://[::1]:7001,b.invalid/2",
		       "unix:///run/r%20.sock?db=1&username=me&password=s3cret@", "./r.sock",
		       "redis+unix://s3cret@/run/r.sock", "rediss://a.invalid"),
	.words = TEXTS("://", "unix:/", "%00", ":65535", ",a,a,a,a,a,a,a,a"),
	.run = run,
};
