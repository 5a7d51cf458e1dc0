/* size.c - a size that is accepted is the one that its digits and its unit say. */
#include <ctype.h>
#include <math.h>

#include "pager/kvpager.h"
#include "tests/fuzz/harness/fuzz.h"

static long double meaning_of(const char *text)
{
	static const char prefixes[] = "kmgt";
	const char *unit = strpbrk(text, "kmgtbKMGTB");
	const char *prefix = unit ? strchr(prefixes, tolower(*unit)) : NULL;

	return ldexpl(strtold(text, NULL), prefix ? 10 * (int)(prefix - prefixes + 1) : 0);
}

static void run(struct input input)
{
	char *text = take_text(&input);
	uint64_t bytes = 7, again;
	int err = kvp_size_parse(text, &bytes);

	if (err) {
		require(err == -EINVAL && bytes == 7 && strstr(kvp_error_message(), "size"));
	} else {
		require(fabsl(meaning_of(text) - (long double)bytes) <= 2);
		/* What we print can be typed back. */
		if (bytes < UINT64_C(1) << 50) {
			require_ok(kvp_size_parse(kvp_size_format(bytes).text, &again));
			require(kvp_max(again, bytes) - kvp_min(again, bytes) <= bytes / 19);
		}
	}
	free(text);
}

const struct target size_target = {
	.name = "size",
	.quick_runs = 5000,
	.max_bytes = 128,
	.seeds = TEXTS("4096", " 1.5 GiB ", "64mb", "16777215.99T", "18446744073709551615 bytes"),
	.run = run,
};
