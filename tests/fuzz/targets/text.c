/* text.c - any bytes are read as text or refused, and are shown without acting on a terminal. */
#include "cli/text.h"

#include "cli/text_file.h"
#include "tests/fuzz/harness/fuzz.h"

static void check_shown(const char *text)
{
	json_t *strict = json_string(text), *escaped = kvp_text_json(text);
	struct stream shown;

	require(kvp_text_is_utf8(text) == (strict != NULL));
	require(escaped && (!strict || json_equal(strict, escaped)));
	json_decref(strict);
	json_decref(escaped);

	stream_open(&shown);
	kvp_text_print(shown.out, text);
	fflush(shown.out);
	require(kvp_text_is_utf8(shown.bytes));
	for (const uint8_t *at = (const uint8_t *)shown.bytes; *at; at++)
		require(*at >= ' ' && *at != 0x7f && (*at != 0xc2 || at[1] >= 0xa0));
	stream_close(&shown);
}

/* The fence is for paths from inputs, and this one is ours. */
__typeof__(kvp_password_file_read) __real_kvp_password_file_read;

static void check_password(const char *path, const char *text)
{
	char *password;

	if (__real_kvp_password_file_read(path, &password)) {
		require(strstr(kvp_error_message(), "the password file"));
		return;
	}
	require(*password && !strpbrk(password, "\r\n") && strstr(text, password) == text);
	free(password);
}

static void run(struct input input)
{
	const char *path = as_file(input.at, input.len_bytes);
	bool has_nul = memchr(input.at, 0, input.len_bytes);
	bool may_have_mark = input.len_bytes && (!*input.at || *input.at >= 0xef);
	char *raw = take_text(&input), *text;
	int err = kvp_text_file_read(path, &text);

	require(!err || strstr(kvp_error_message(), path));
	if (!may_have_mark)
		require(has_nul ? err == -EINVAL : !err && !strcmp(text, raw));
	if (!err) {
		check_password(path, text);
		free(text);
	}
	check_shown(raw);
	free(raw);
}

static void start(void)
{
	static const char utf16[] = "\xff\xfep\0w\0\x3d\xd8\x11\xdd\r\0\n\0";

	add_seed(utf16, sizeof(utf16) - 1);
}

const struct target text_target = {
	.name = "text",
	.quick_runs = 500,
	.max_bytes = 256,
	.seeds = TEXTS("plain\r\n",
		       "\xef\xbb\xbf\xc3\xa9 \xf0\x9f\x94\x91 \x1b[2J \xc2\x9b \xed\xa0\x80"),
	.start = start,
	.run = run,
};
