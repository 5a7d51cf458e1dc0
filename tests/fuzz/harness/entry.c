/*
 * entry.c - hand libFuzzer's inputs to the target that KVP_FUZZ_TARGET names.
 *
 * With KVP_FUZZ_DIR it first writes that target's seeds to corpus/ there, and its dictionary.
 */
#include <limits.h>
#include <sodium.h>
#include <stdarg.h>
#include <unistd.h>

#include "tests/fuzz/harness/fuzz.h"

int LLVMFuzzerInitialize(int *argc, char ***argv);
int LLVMFuzzerTestOneInput(const uint8_t *data, size_t len_bytes);

static const struct target *const targets[] = {
	&size_target,	 &options_target,   &text_target,  &policy_target, &url_target,
	&address_target, &settings_target,  &times_target, &trace_target,  &projections_target,
	&store_target,	 &resp_scan_target, &resp_target,  &native_target, &client_target,
	&http_target,	 &remote_target,    &epoch_target, &folder_target,
};

static const struct target *target;
/* libFuzzer may close standard error, to silence the code under test. */
static int report_fd;

void fail_at(const char *file, int line, const char *format, ...)
{
	va_list args;

	dprintf(report_fd, "%s:%d: ", file, line);
	va_start(args, format);
	vdprintf(report_fd, format, args);
	va_end(args);
	dprintf(report_fd, "\n");
	abort();
}

static FILE *create(const char *name)
{
	const char *dir = getenv("KVP_FUZZ_DIR");
	char path[PATH_MAX] = "/dev/null";
	FILE *file;

	if (dir)
		snprintf(path, sizeof(path), "%s/%s", dir, name);
	file = fopen(path, "w");
	require_msg(file, "cannot write %s", path);
	return file;
}

void add_seed(const void *bytes, size_t len_bytes)
{
	static int nr_seeds;
	char name[32];
	FILE *file;

	require(len_bytes <= target->max_bytes);
	snprintf(name, sizeof(name), "corpus/seed-%d", nr_seeds++);
	file = create(name);
	require(fwrite(bytes, 1, len_bytes, file) == len_bytes && !fclose(file));
}

static void write_dictionary(void)
{
	FILE *file = create("dictionary");

	/* libFuzzer refuses one without words. */
	fputs("\"\\x00\"\n", file);
	for (const char *const *word = target->words; word && *word; word++) {
		fputc('"', file);
		for (const char *at = *word; *at; at++)
			fprintf(file, "\\x%02x", (uint8_t)*at);
		fputs("\"\n", file);
	}
	require(!fclose(file));
}

static void choose_target(const char *name)
{
	bool is_listing = !strcmp(name, "list");

	for (size_t i = 0; i < ARRAY_SIZE(targets); i++) {
		if (is_listing)
			printf("%s %u %u\n", targets[i]->name, targets[i]->quick_runs,
			       targets[i]->max_bytes);
		else if (!strcmp(name, targets[i]->name))
			target = targets[i];
	}
	if (target)
		return;
	if (!is_listing)
		fputs("KVP_FUZZ_TARGET must name a target, or be \"list\"\n", stderr);
	exit(is_listing ? 0 : 2);
}

int LLVMFuzzerInitialize(int *argc, char ***argv)
{
	const char *name = getenv("KVP_FUZZ_TARGET");

	(void)argc, (void)argv;
	report_fd = dup(STDERR_FILENO);
	require(sodium_init() >= 0);
	choose_target(name ? name : "");
	write_dictionary();
	for (const char *const *seed = target->seeds; seed && *seed; seed++)
		add_seed(*seed, strlen(*seed));
	if (target->start)
		target->start();
	return 0;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t len_bytes)
{
	kvp_error_set("%s", "");
	target->run((struct input){ data, len_bytes });
	return 0;
}
