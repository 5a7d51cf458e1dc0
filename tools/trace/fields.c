/* fields.c - recognize fields by name, and read numbers and ids as people's tools write them. */
#include "tools/trace/fields.h"

#include <ctype.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/util.h"

#define MAX_NAME_BYTES 32
#define MAX_NUMBER_BYTES 64
#define MAX_TOKENS INT32_MAX

/* In lower case, and without what is not a letter or digit. */
static const struct {
	const char *name;
	enum kvp_field field;
} names[] = {
	{ "timestamp", KVP_FIELD_TIME },	{ "arrivedat", KVP_FIELD_TIME },
	{ "inputlength", KVP_FIELD_INPUT },	{ "contexttokens", KVP_FIELD_INPUT },
	{ "requesttokens", KVP_FIELD_INPUT },	{ "numprefilltokens", KVP_FIELD_INPUT },
	{ "outputlength", KVP_FIELD_OUTPUT },	{ "generatedtokens", KVP_FIELD_OUTPUT },
	{ "responsetokens", KVP_FIELD_OUTPUT }, { "numdecodetokens", KVP_FIELD_OUTPUT },
	{ "hashids", KVP_FIELD_IDS },
};

enum kvp_field kvp_field_named(const char *name)
{
	char plain[MAX_NAME_BYTES];
	size_t len = 0;

	/* A remark may follow, as in "Timestamp (UTC)". */
	for (; *name && *name != '(' && len < sizeof(plain) - 1; name++)
		if (isalnum((unsigned char)*name))
			plain[len++] = (char)tolower((unsigned char)*name);
	plain[len] = '\0';
	for (size_t i = 0; i < ARRAY_SIZE(names); i++)
		if (!strcmp(plain, names[i].name))
			return names[i].field;
	return KVP_NR_FIELDS;
}

char *kvp_field_trim(char *text)
{
	size_t len;

	text += strspn(text, " \t");
	len = strlen(text);
	while (len && (text[len - 1] == ' ' || text[len - 1] == '\t'))
		len--;
	text[len] = '\0';
	return text;
}

static bool is_group(const char *text, char mark)
{
	return *text == mark && strspn(text + 1, KVP_DIGITS) == 3;
}

/* The mark after the first digits, if it could be one between thousands; otherwise 0. */
static char group_mark(const char *digits)
{
	size_t len = strspn(digits, KVP_DIGITS);

	if (len < 1 || len > 3 || *digits == '0' || !digits[len] || !strchr(",. '_", digits[len]))
		return 0;
	return is_group(digits + len, digits[len]) ? digits[len] : 0;
}

/* Whether a point or comma stands alone before three last digits, as in "1.234". */
static bool has_two_readings(const char *digits)
{
	char mark = group_mark(digits);

	return (mark == '.' || mark == ',') && !strchr(digits, mark)[4];
}

/* With @grouped, the first mark is between thousands wherever it could be. */
static bool parse_real(const char *text, bool grouped, double *value)
{
	char plain[MAX_NUMBER_BYTES], *out = plain, *end;
	char mark;

	if (strlen(text) >= sizeof(plain))
		return false;
	if (*text == '-' || *text == '+')
		*out++ = *text++;
	/* In "3.740e2" it is not. */
	mark = grouped && !strpbrk(text, "eE") ? group_mark(text) : 0;
	while (isdigit((unsigned char)*text) || (mark && is_group(text, mark) && text++))
		*out++ = *text++;
	if (*text && *text == mark)
		return false;
	if (*text == ',' || *text == '.') {
		*out++ = '.';
		text++;
	}
	/* strtod() would also take words and hexadecimal. */
	if (text[strspn(text, KVP_DIGITS "eE+-")])
		return false;
	memcpy(out, text, strlen(text) + 1);
	*value = strtod(plain, &end);
	return end != plain && !*end && isfinite(*value);
}

bool kvp_field_real(const char *text, bool point_is_decimal, double *value)
{
	const char *digits = text + (*text == '-');

	return parse_real(text,
			  !has_two_readings(digits) || (point_is_decimal && strchr(digits, ',')),
			  value);
}

/* Returns what is wrong with a count, or NULL. */
static const char *parse_tokens(const char *text, struct kvp_number_style *style, double *value)
{
	bool grouped = true;

	if (has_two_readings(text)) {
		const char *mark = strpbrk(text, ".,");

		/* Unless it ends in zeros, only one reading is whole. */
		if (style->point_is_decimal)
			grouped = *mark == ',';
		else if (strcmp(mark + 1, "000") != 0)
			style->saw_no_decimals = true;
		else if (!style->saw_no_decimals)
			return "could have thousands or decimals; write it without a mark";
	}
	if (!parse_real(text, grouped, value))
		return "is not a number";
	style->saw_no_decimals |= !text[strspn(text, KVP_DIGITS)];
	if (*value < 0)
		return "is negative";
	if (*value != floor(*value))
		return "is not a whole number of tokens";
	return *value > MAX_TOKENS ? "is too large for a number of tokens" : NULL;
}

int kvp_field_tokens(const struct kvp_reader *reader, const char *name, const char *text,
		     struct kvp_number_style *style, uint32_t *nr_tokens)
{
	const char *fault;
	double value;

	if (!*text)
		return kvp_reader_fail(reader, "%.40s is empty", name);
	fault = parse_tokens(text, style, &value);
	if (fault)
		return kvp_reader_fail(reader, "%.40s '%.60s' %s", name, text, fault);
	*nr_tokens = (uint32_t)value;
	return 0;
}

static bool means_missing(const char *text, size_t len)
{
	static const char *const words[] = { "", "nan", "null", "none", "n/a", "infinity", "..." };

	for (size_t i = 0; i < ARRAY_SIZE(words); i++)
		if (len == strlen(words[i]) && !strncasecmp(text, words[i], len))
			return true;
	return false;
}

int kvp_field_id(struct kvp_reader *reader, const char *name, const char *text, size_t len)
{
	size_t nr_whole = *text == '-';

	if (means_missing(text, len))
		return kvp_reader_fail(reader, "%.40s has '%.*s' in place of an id", name, (int)len,
				       text);
	nr_whole += strspn(text + nr_whole, KVP_DIGITS);
	if (nr_whole && nr_whole < len && text[nr_whole] == '.') {
		/* Past 15 digits, whatever wrote an id as a float has rounded it. */
		if (nr_whole > 15 || nr_whole + 1 + strspn(text + nr_whole + 1, "0") < len)
			return kvp_reader_fail(reader,
					       "%.40s has '%.*s', a fraction or a rounded id; "
					       "write ids as integers or strings",
					       name, (int)kvp_min(len, 60), text);
		len = nr_whole;
	}
	return kvp_reader_add_block(reader, text, len);
}

int kvp_field_ids(struct kvp_reader *reader, const char *name, const char *text)
{
	static const char between[] = "[](){},;| \t\n\"'";
	int err = 0;

	if (!*text)
		return kvp_reader_fail(reader, "%.40s is empty; a prompt without blocks is []",
				       name);
	if (*text == '[' && text[strlen(text) - 1] != ']')
		return kvp_reader_fail(reader, "the list in %.40s is cut short, or not in quotes",
				       name);
	while (!err && *(text += strspn(text, between))) {
		size_t len = strcspn(text, between);

		err = kvp_field_id(reader, name, text, len);
		text += len;
	}
	return err;
}
