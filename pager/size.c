/* size.c - read sizes as people type them. */
#include <ctype.h>
#include <string.h>
#include <strings.h>

#include "pager/abi.h"

static const char *skip_spaces(const char *text)
{
	while (isspace((unsigned char)*text))
		text++;
	return text;
}

static bool is_digit(char c)
{
	return c >= '0' && c <= '9';
}

/* Consumes "K", "kb", "KiB", "B", "bytes" and so on, and gives the unit's logarithm. */
static unsigned int parse_unit(const char **text)
{
	static const char prefixes[] = "KkMmGgTt";
	const char *prefix = **text ? strchr(prefixes, **text) : NULL;

	if (prefix)
		*text += (*text)[1] == 'i' || (*text)[1] == 'I' ? 2 : 1;
	if (!strncasecmp(*text, "bytes", 5))
		*text += 5;
	else if (**text == 'b' || **text == 'B')
		*text += 1;
	return prefix ? 10 * ((prefix - prefixes) / 2 + 1) : 0;
}

/* strtod() would follow the host's locale, and accept signs, exponents and "nan". */
int kvp_size_parse(const char *text, uint64_t *bytes)
{
	uint64_t whole = 0, size;
	double fraction = 0, place = 1;
	bool has_digits = false, overflows = false;
	unsigned int shift;
	const char *at;

	if (kvp_abi_require(text, "the size") || kvp_abi_require(bytes, "bytes"))
		return -EINVAL;
	for (at = skip_spaces(text); is_digit(*at); at++, has_digits = true)
		overflows |= __builtin_mul_overflow(whole, 10, &whole) ||
			     __builtin_add_overflow(whole, *at - '0', &whole);
	if (*at == '.')
		for (at++; is_digit(*at); at++, has_digits = true) {
			place /= 10;
			fraction += place * (*at - '0');
		}
	at = skip_spaces(at);
	shift = parse_unit(&at);
	if (!has_digits || *skip_spaces(at) || (fraction > 0 && !shift))
		return kvp_fail(-EINVAL,
				"\"%.64s\" is not a size; write it like 4096, 64M or 1.5GiB", text);
	if (overflows || whole > UINT64_MAX >> shift ||
	    __builtin_add_overflow(whole << shift,
				   (uint64_t)(fraction * (double)(UINT64_C(1) << shift)), &size))
		return kvp_fail(-EINVAL, "the size \"%.64s\" is too large", text);
	*bytes = size;
	return 0;
}
