/* parse.c - read policy strings: NAME or NAME:key=value,key=value. */
#include <math.h>
#include <stdio.h>
#include <string.h>

#include "pager/abi.h"
#include "pager/policy/parts.h"

#define BLANKS " \t\r\n"
#define MAX_WINDOW 4096

enum kind {
	COUNT,
	NUMBER,
	CHOICE,
	NAME,
	PATH
};

struct param {
	const char *name;
	size_t offset;
	enum kind kind;
	double low;
	double high;
	const char *choices; /* with commas between, in the order of their values */
};

#define FIELD(name) #name, offsetof(struct kvp_spec, name)
#define CODES "none,int8,int4,int2"

static const struct param params[] = {
	{ FIELD(budget), COUNT, 1, KVP_MAX_TOKENS, NULL },
	{ FIELD(ratio), NUMBER, 1, 1e6, NULL },
	{ "scorer", offsetof(struct kvp_spec, scorer_name), NAME, 0, 0, NULL },
	{ "projections", offsetof(struct kvp_spec, path), PATH, 0, 0, NULL },
	{ FIELD(sinks), COUNT, 0, KVP_MAX_TOKENS, NULL },
	{ FIELD(recent), COUNT, 0, KVP_MAX_TOKENS, NULL },
	{ "recent", offsetof(struct kvp_spec, recent_share), NUMBER, 0, 1, NULL },
	{ FIELD(window), COUNT, 1, MAX_WINDOW, NULL },
	{ FIELD(pool), CHOICE, 0, 0, "avg,max" },
	{ FIELD(width), COUNT, 1, 255, NULL },
	{ FIELD(stride), COUNT, 1, KVP_MAX_TOKENS, NULL },
	{ FIELD(alpha), NUMBER, 0, 1, NULL },
	{ FIELD(beta), NUMBER, 1, 1e6, NULL },
	{ FIELD(schedule), CHOICE, 0, 0, "paper,kvpress" },
	{ FIELD(drop), NUMBER, 0, 1, NULL },
	{ FIELD(growth), NUMBER, 0, 1.5, NULL },
	{ FIELD(rings), COUNT, 1, KVP_MAX_RINGS, NULL },
	{ FIELD(gamma), NUMBER, 0, 1, NULL },
	{ FIELD(positions), CHOICE, 0, 0, "original,rank" },
	{ FIELD(recovery), NUMBER, 0, 1, NULL },
	{ FIELD(heavy), NUMBER, 0, 1, NULL },
	{ FIELD(local), NUMBER, 0, 1, NULL },
	{ FIELD(salient), NUMBER, 0, 1, NULL },
	{ FIELD(probes), NUMBER, 0.001, 1, NULL },
	{ FIELD(segment), COUNT, 1, KVP_MAX_TOKENS, NULL },
	{ FIELD(recall), CHOICE, 0, 0, "auto,on,off" },
	{ FIELD(tolerance), NUMBER, 0, 1, NULL },
	{ FIELD(hot), COUNT, 0, KVP_MAX_TOKENS, NULL },
	{ FIELD(dense), COUNT, 0, KVP_MAX_LAYERS, NULL },
	{ FIELD(keep), NUMBER, 0, 1, NULL },
	{ FIELD(decode), NUMBER, 0, 1, NULL },
	{ FIELD(every), COUNT, 1, KVP_MAX_LAYERS, NULL },
	{ FIELD(quant), CHOICE, 0, 0, CODES ",f16,bf16" },
	{ FIELD(kquant), CHOICE, 0, 0, CODES },
	{ FIELD(vquant), CHOICE, 0, 0, CODES },
	{ FIELD(residual), COUNT, 0, KVP_MAX_TOKENS, NULL },
	{ FIELD(scales), CHOICE, 0, 0, "rotated,channel" },
	{ FIELD(max_error), NUMBER, 1e-6, 1e6, NULL },
};

#define QUOTED(text) (int)kvp_min((text).len, 64), (text).at

struct parser {
	struct kvp_spec spec;
	uint64_t allowed; /* a bit for each of params[] */
	uint64_t given;
};

/* What comes before the next of @stops, without blanks around it. *@rest moves past the stop. */
static struct kvp_text next_field(const char **rest, const char *stops)
{
	struct kvp_text field = { *rest + strspn(*rest, BLANKS), 0 };

	field.len = strcspn(field.at, stops);
	*rest = field.at + field.len + (field.at[field.len] != 0);
	while (field.len && strchr(BLANKS, field.at[field.len - 1]))
		field.len--;
	return field;
}

static int fold(char c)
{
	if (c >= 'A' && c <= 'Z')
		return c - 'A' + 'a';
	return c == '_' ? '-' : c;
}

static bool same_word(struct kvp_text a, struct kvp_text b)
{
	for (size_t i = 0; a.len == b.len && i < a.len; i++)
		if (fold(a.at[i]) != fold(b.at[i]))
			return false;
	return a.len == b.len;
}

static bool is_word(struct kvp_text text, const char *word)
{
	return same_word(text, (struct kvp_text){ word, strlen(word) });
}

static uint64_t bits_named(struct kvp_text name)
{
	uint64_t bits = 0;

	for (size_t i = 0; i < ARRAY_SIZE(params); i++)
		bits |= (uint64_t)is_word(name, params[i].name) << i;
	return bits;
}

static uint64_t bits_of(const char *names)
{
	uint64_t bits = 0;

	while (*names)
		bits |= bits_named(next_field(&names, ","));
	return bits;
}

struct word_list {
	char text[KVP_MESSAGE_BYTES];
	size_t len;
};

static void list_word(struct word_list *list, const char *word, size_t len)
{
	list->len += snprintf(list->text + list->len, sizeof(list->text) - list->len, "%s%.*s",
			      list->len ? ", " : "", (int)len, word);
}

/* Plain decimals, whatever the locale. NaN if it is anything else. */
static double read_decimal(struct kvp_text text)
{
	double digits = 0, scale = 0;
	bool any = false;

	for (size_t i = 0; i < text.len; i++) {
		if (text.at[i] == '.' && !scale) {
			scale = 1;
			continue;
		}
		if (text.at[i] < '0' || text.at[i] > '9')
			return NAN;
		digits = digits * 10 + (text.at[i] - '0');
		scale *= 10;
		any = true;
	}
	return any ? digits / (scale ? scale : 1) : NAN;
}

/* Also with an exponent, as languages print small numbers. */
static double read_number(struct kvp_text text)
{
	for (size_t i = 0; i + 1 < text.len; i++) {
		size_t start = i + 1 + (text.at[i + 1] == '-' || text.at[i + 1] == '+');
		double exponent, digits;

		if (fold(text.at[i]) != 'e')
			continue;
		exponent = read_decimal((struct kvp_text){ text.at + start, text.len - start });
		digits = read_decimal((struct kvp_text){ text.at, i });
		if (exponent != floor(exponent))
			return NAN;
		return text.at[i + 1] == '-' ? digits / pow(10, exponent) :
					       digits * pow(10, exponent);
	}
	return read_decimal(text);
}

static int set_number(void *field, const struct param *param, struct kvp_text value)
{
	double number = read_number(value);

	if (param->offset == offsetof(struct kvp_spec, recent) && is_word(value, "half")) {
		*(uint32_t *)field = KVP_HALF_BUDGET;
		return 0;
	}
	if (!(number >= param->low && number <= param->high) ||
	    (param->kind == COUNT && number != floor(number)))
		return kvp_fail(-EINVAL, "%s must be a %s from %.10g to %.10g, not \"%.*s\"",
				param->name,
				param->kind == COUNT ? "whole number" : "decimal number",
				param->low, param->high, QUOTED(value));
	if (param->kind == COUNT)
		*(uint32_t *)field = (uint32_t)number;
	else
		*(double *)field = number;
	return 0;
}

static int set_choice(uint32_t *field, const struct param *param, struct kvp_text value)
{
	struct word_list valid = { 0 };
	const char *rest = param->choices;

	for (*field = 0; *rest; ++*field) {
		struct kvp_text choice = next_field(&rest, ",");

		if (same_word(value, choice))
			return 0;
		list_word(&valid, choice.at, choice.len);
	}
	return kvp_fail(-EINVAL, "unknown %s \"%.*s\"; the choices are: %s", param->name,
			QUOTED(value), valid.text);
}

/* A path runs to the next comma, unless it is in double quotes. */
static int set_path(struct kvp_text *field, const char **rest)
{
	const char *start = *rest + strspn(*rest, BLANKS), *end;

	if (*start != '"') {
		*field = next_field(rest, ",");
		return 0;
	}
	end = strchr(start + 1, '"');
	if (end)
		*rest = end + 1;
	if (!end || next_field(rest, ",").len)
		return kvp_fail(-EINVAL, "a path that starts with a quote must end with one");
	*field = (struct kvp_text){ start + 1, end - start - 1 };
	return 0;
}

/* *@rest moves past its value. */
static int set_param(struct kvp_spec *spec, const struct param *param, const char **rest)
{
	char *field = (char *)spec + param->offset;
	struct kvp_text value;

	if (param->kind == PATH)
		return set_path((void *)field, rest);
	value = next_field(rest, ",");
	if (param->kind == CHOICE)
		return set_choice((void *)field, param, value);
	if (param->kind != NAME)
		return set_number(field, param, value);
	if (value.len >= KVP_SCORER_NAME_BYTES)
		return kvp_fail(-EINVAL, "no scorer has a name as long as \"%.*s\"", QUOTED(value));
	snprintf(field, KVP_SCORER_NAME_BYTES, "%.*s", QUOTED(value));
	return 0;
}

static int unknown_param(const struct parser *parser, struct kvp_text name)
{
	struct word_list valid = { 0 };

	if (!parser->allowed)
		return kvp_fail(-EINVAL,
				"the policy \"exact\" is lossless and takes no parameters, but got "
				"\"%.*s\"; \"keep\" quantizes without evicting",
				QUOTED(name));
	for (size_t i = 0; i < ARRAY_SIZE(params); i++)
		if (parser->allowed >> i & 1)
			list_word(&valid, params[i].name, strlen(params[i].name));
	return kvp_fail(-EINVAL, "the policy \"%s\" has no parameter \"%.*s\"; the choices are: %s",
			parser->spec.preset->name, QUOTED(name), valid.text);
}

static int read_params(struct parser *parser, const char *rest)
{
	int err = 0;

	parser->given = 0;
	while (!err && rest[strspn(rest, BLANKS)]) {
		struct kvp_text name = next_field(&rest, "=,");
		uint64_t bit = bits_named(name) & parser->allowed;

		if (!bit)
			return unknown_param(parser, name);
		if (rest[-1] != '=')
			return kvp_fail(-EINVAL, "the parameter %.*s needs a value, after \"=\"",
					QUOTED(name));
		if (parser->given & bit)
			return kvp_fail(-EINVAL, "the parameter %.*s is given twice", QUOTED(name));
		parser->given |= bit;
		err = set_param(&parser->spec, &params[__builtin_ctzll(bit)], &rest);
	}
	return err;
}

static int find_preset(struct kvp_text name, const struct kvp_preset **out)
{
	struct word_list valid = { 0 };

	for (uint32_t i = 0; (*out = kvp_preset(i)); i++) {
		if (is_word(name, (*out)->name))
			return 0;
		list_word(&valid, (*out)->name, strlen((*out)->name));
	}
	return kvp_fail(-EINVAL, "unknown policy \"%.*s\"; the choices are: %s", QUOTED(name),
			valid.text);
}

static uint64_t implied_params(const struct kvp_preset *preset)
{
	bool quantizes = preset->wish || (preset->traits & KVP_POLICY_PROJECTS);
	uint64_t bits = quantizes ? bits_of("quant,kquant,vquant,max_error") : 0;

	if (preset->wish == kvp_wish_uniform)
		bits |= bits_of("residual,scales");
	if (preset->traits & KVP_POLICY_TAKES_BUDGET)
		bits |= bits_of("budget,sinks");
	return bits | (preset->traits & KVP_POLICY_TAKES_RATIO ? bits_of("ratio") : 0);
}

/* "recent" is a count, or in PyramidInfer a share of the prompt. */
static uint64_t possible_params(const struct kvp_preset *preset)
{
	uint64_t both = bits_of("recent"), count = both & -both;

	return ~(preset->traits & KVP_POLICY_PRUNES ? count : both - count);
}

static bool is_given(const struct parser *parser, const char *name)
{
	return parser->given & bits_of(name);
}

/* Defaults shrink to fit a small budget; what the user gave must fit as it is. */
static int fit_budget(struct parser *parser)
{
	struct kvp_spec *spec = &parser->spec;
	uint32_t nr_protected;

	if (is_given(parser, "budget") && is_given(parser, "ratio"))
		return kvp_fail(-EINVAL, "give either a budget or a ratio, not both");
	if (spec->ratio)
		spec->budget = 0;
	if (spec->budget && !is_given(parser, "sinks"))
		spec->sinks =
			kvp_min(spec->sinks, spec->sinks > 4 ? spec->budget / 4 : spec->budget / 2);
	if (spec->preset->scorer == &kvp_scorer_window) {
		if (spec->budget && !is_given(parser, "window"))
			spec->window = kvp_clamp(spec->budget / 2, 1, spec->window);
		spec->recent = spec->window;
	} else if (spec->budget && !is_given(parser, "recent") && spec->recent != KVP_HALF_BUDGET) {
		spec->recent = kvp_min(spec->recent, spec->budget / 2);
	}
	nr_protected = spec->sinks + kvp_spec_recent(spec, spec->budget);
	if (spec->budget && nr_protected > spec->budget)
		return kvp_fail(-EINVAL,
				"a budget of %u cannot hold the %u sinks and recent tokens that "
				"are always kept",
				spec->budget, nr_protected);
	return 0;
}

static int settle(struct parser *parser)
{
	struct kvp_spec *spec = &parser->spec;
	uint32_t code = spec->quant < KVP_NR_CODES ? spec->quant : KVP_CODE_FLOAT;

	spec->kquant = is_given(parser, "kquant") ? spec->kquant : code;
	spec->vquant = is_given(parser, "vquant") ? spec->vquant : code;
	spec->positions_given = is_given(parser, "positions");
	if (parser->given & bits_of("tolerance,hot") && spec->recall == KVP_RECALL_OFF)
		return kvp_fail(-EINVAL, "tolerance and hot have no meaning with recall=off");
	if (spec->recent == KVP_HALF_BUDGET && !(spec->preset->traits & KVP_POLICY_TAKES_BUDGET))
		return kvp_fail(-EINVAL,
				"recent=half needs a budget, and the policy \"%s\" has none",
				spec->preset->name);
	if (spec->width % 2 == 0)
		return kvp_fail(-EINVAL, "width must be odd, not %u", spec->width);
	if ((parser->allowed & bits_of("scorer")) && !spec->scorer_name[0])
		return kvp_fail(-EINVAL, "the policy \"%s\" needs scorer=NAME", spec->preset->name);
	if ((spec->preset->traits & KVP_POLICY_PROJECTS) && !spec->path.len)
		return kvp_fail(
			-EINVAL,
			"the policy \"%s\" needs projections=FILE, which `python -m kvpager "
			"calibrate` writes",
			spec->preset->name);
	return spec->preset->traits & KVP_POLICY_TAKES_BUDGET ? fit_budget(parser) : 0;
}

int kvp_spec_parse(const char *text, struct kvp_spec *out)
{
	struct parser parser = {
		.spec = { .width = 1, .stride = 1, .alpha = 1, .beta = 1, .residual = 28 },
	};
	const char *rest = text ? text : "exact";
	int err = find_preset(next_field(&rest, ":"), &parser.spec.preset);

	if (err)
		return err;
	parser.allowed = possible_params(parser.spec.preset);
	err = read_params(&parser, parser.spec.preset->defaults);
	if (err)
		return err;
	if (parser.spec.preset->traits & KVP_POLICY_TAKES_BUDGET)
		parser.spec.budget = 1024;
	parser.allowed = parser.given | implied_params(parser.spec.preset);
	err = read_params(&parser, rest);
	if (!err)
		err = settle(&parser);
	if (!err)
		*out = parser.spec;
	return err;
}

int kvp_policy_check(const char *policy)
{
	struct kvp_spec spec;

	return kvp_spec_parse(policy, &spec);
}

int kvp_policy_traits(const char *policy, uint32_t *traits)
{
	struct kvp_spec spec;
	int err = kvp_abi_require(traits, "traits");

	if (!err)
		err = kvp_spec_parse(policy, &spec);
	if (!err)
		*traits = spec.preset->traits &
			  ~(spec.positions == KVP_POSITIONS_RANK || spec.path.len ?
				    0 :
				    KVP_POLICY_USES_ROPE) &
			  ~(spec.recall == KVP_RECALL_OFF ? KVP_POLICY_RECALLS : 0);
	return err;
}
