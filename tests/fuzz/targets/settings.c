/*
 * settings.c - an INI file is refused by its line, or gives settings that hold together. Its
 * line ends change nothing. It is only read: no daemon starts from it.
 */
#include "daemon/settings.h"

#include "cli/text.h"
#include "daemon/tenant.h"
#include "tests/fuzz/harness/fuzz.h"

static void check(const struct kvp_settings *settings)
{
	bool has_password = false;

	require(settings->nr_tenants >= 1 && settings->nr_tenants <= KVP_MAX_TENANTS);
	require(!settings->ram_bytes || settings->ram_bytes >= KVP_TENANT_MIN_RAM_BYTES);
	require(settings->login_seconds > 0 && settings->stall_seconds > 0);
	for (uint32_t i = 0; i < settings->nr_tenants; i++) {
		const struct kvp_tenant_settings *tenant = &settings->tenants[i];

		require(*tenant->name && kvp_text_is_utf8(tenant->name));
		require(tenant->access.nr_uids || tenant->access.password.is_set);
		require(!settings->ram_bytes || tenant->ram_bytes <= settings->ram_bytes);
		has_password |= tenant->access.password.is_set;
		for (uint32_t j = 0; j < i; j++)
			require(!kvp_secret_matches(&settings->tenants[j].access.password,
						    &tenant->access.password));
	}
	require(has_password || !kvp_address_is_public(&settings->resp_address));
	require(settings->metrics_secret.is_set ||
		!kvp_address_is_public(&settings->metrics_address));
}

/* Writes what the file comes to, or why it is refused. */
static void load(const void *bytes, size_t len_bytes, FILE *out)
{
	char *argv[] = { "kvpagerd", "--config", (char *)as_file(bytes, len_bytes) };
	struct kvp_settings *settings;
	int status, err = kvp_settings_load(ARRAY_SIZE(argv), argv, &settings, &status);

	require_cause(err);
	if (err) {
		fputs(kvp_error_message(), out);
	} else {
		check(settings);
		fwrite(&settings->ram_bytes, sizeof(settings->ram_bytes), 1, out);
		fputs(settings->disk_dir ? settings->disk_dir : "", out);
		for (uint32_t i = 0; i < settings->nr_tenants; i++) {
			fputs(settings->tenants[i].name, out);
			fwrite(settings->tenants[i].access.password.digest, 32, 1, out);
		}
		kvp_settings_free(settings);
	}
	fflush(out);
}

static void run(struct input input)
{
	struct stream plain, windows, verdict;

	stream_open(&plain);
	load(input.at, input.len_bytes, plain.out);
	if (input.len_bytes && *input.at && *input.at < 0xef &&
	    !memchr(input.at, '\r', input.len_bytes)) {
		stream_open(&windows);
		stream_open(&verdict);
		fputs("\xef\xbb\xbf", windows.out);
		for (size_t i = 0; i < input.len_bytes; i++)
			fprintf(windows.out, "%s%c", input.at[i] == '\n' ? "\r" : "", input.at[i]);
		fflush(windows.out);
		load(windows.bytes, windows.len_bytes, verdict.out);
		require(verdict.len_bytes == plain.len_bytes &&
			!memcmp(verdict.bytes, plain.bytes, plain.len_bytes));
		stream_close(&verdict);
		stream_close(&windows);
	}
	stream_close(&plain);
}

const struct target settings_target = {
	.name = "settings",
	.quick_runs = 400,
	.max_bytes = 2048,
	.seeds = TEXTS("[kvpagerd] ; all\nram = 1G # note\ndisk: ~alice/kv\ndisk_size = \"2 GiB\"\n"
		       "replacement = lru\nio-engine = threads\nremote = redis://a.invalid/1\n"
		       "remote-timeout = 200ms\nmax-connections = 64\nlogin-timeout = 1\n"
		       "[tenant a]\nusers = alice, 7\nram = 100M\ndisk = 2M\nmax-connections = 4\n"
		       "[Tenant: 'b']\npassword = 'x ; y'\n[tenant.c]\npassword-file = secret\n",
		       "socket = ~/s\nresp = 0.0.0.0:6379\nmetrics = [::]:9477\nsocket-mode = 660\n"
		       "socket-group = staff\npassword = a#b\nmetrics-password-file = m\n"
		       "stall timeout = 3s\n"),
	.words = TEXTS("\n[tenant ", "]\n", " = ", "\n\f", "\xc2\xa0", "\xef\xbb\xbf",
		       "\xe2\x80\x9c", "16777215T", "\nuser = ", "\nmetrics-password = "),
	.run = run,
};
