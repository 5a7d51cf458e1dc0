/*
 * json.c - Mooncake's traces: a JSON object for each request, on lines or in an array.
 *
 * jansson gets one object at a time. That keeps its memory small, and tells each one's line.
 */
#include <ctype.h>
#include <jansson.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/util.h"
#include "tools/trace/fields.h"
#include "tools/trace/formats.h"

/* jansson refuses integers beyond 63 bits, which hashes often are. */
#define MAX_SAFE_DIGITS 18
#define VALUE_BYTES 80

static const char *const field_names[KVP_NR_FIELDS] = { "timestamp", "input_length",
							"output_length", "hash_ids" };

struct parser {
	struct kvp_reader *reader;
	struct kvp_times *times;
	const char *at;
	uint64_t line; /* of @at */
	char *object; /* the present one's text, as jansson can take it */
	uint64_t object_len, object_room;
	bool required[KVP_NR_FIELDS];
};

struct value_text {
	char text[VALUE_BYTES];
};

/* Numbers and strings take one path from here, so that quotes change nothing. */
static struct value_text spell(const json_t *value)
{
	static const char *const kinds[] = {
		[JSON_OBJECT] = "{...}", [JSON_ARRAY] = "[...]", [JSON_TRUE] = "true",
		[JSON_FALSE] = "false",	 [JSON_NULL] = "null",
	};
	struct value_text out;

	if (json_is_integer(value))
		snprintf(out.text, VALUE_BYTES, "%" JSON_INTEGER_FORMAT, json_integer_value(value));
	else if (json_is_real(value))
		snprintf(out.text, VALUE_BYTES, "%.16g", json_real_value(value));
	else
		snprintf(out.text, VALUE_BYTES, "%s",
			 json_is_string(value) ? json_string_value(value) :
						 kinds[json_typeof(value)]);
	return out;
}

static int read_id(struct kvp_reader *reader, const json_t *id)
{
	const char *name = field_names[KVP_FIELD_IDS];
	struct value_text number;

	if (json_is_string(id))
		return kvp_field_id(reader, name, json_string_value(id), json_string_length(id));
	number = spell(id);
	if (!json_is_number(id))
		return kvp_reader_fail(reader, "%s has '%s' in place of an id", name, number.text);
	/* With a point, a rounded one is seen for what it is. */
	if (json_is_real(id))
		snprintf(number.text, VALUE_BYTES, "%#.16g", json_real_value(id));
	return kvp_field_id(reader, name, number.text, strlen(number.text));
}

static int read_ids(struct kvp_reader *reader, const json_t *ids)
{
	const char *name = field_names[KVP_FIELD_IDS];
	int err = 0;

	if (json_is_string(ids) && *json_string_value(ids) == '[')
		return kvp_field_ids(reader, name, json_string_value(ids));
	if (!json_is_array(ids))
		return kvp_reader_fail(reader, "%s '%s' is not a list", name, spell(ids).text);
	for (size_t i = 0; !err && i < json_array_size(ids); i++)
		err = read_id(reader, json_array_get(ids, i));
	return err;
}

static int read_tokens(const struct kvp_reader *reader, json_t *const *values, enum kvp_field field,
		       uint32_t *nr_tokens)
{
	struct kvp_number_style style = { .point_is_decimal = true };
	struct value_text value;

	if (!values[field])
		return 0;
	value = spell(values[field]);
	return kvp_field_tokens(reader, field_names[field], kvp_field_trim(value.text), &style,
				nr_tokens);
}

static int find_fields(struct parser *parser, json_t *object, json_t **values)
{
	bool is_first = !parser->reader->trace->nr_requests;

	for (void *at = json_object_iter(object); at; at = json_object_iter_next(object, at)) {
		enum kvp_field field = kvp_field_named(json_object_iter_key(at));

		if (field < KVP_NR_FIELDS && !values[field])
			values[field] = json_object_iter_value(at);
	}
	for (int i = 0; i < KVP_NR_FIELDS; i++) {
		/* Mooncake's own names come before those of other traces. */
		if (json_object_get(object, field_names[i]))
			values[i] = json_object_get(object, field_names[i]);
		parser->required[i] |= is_first && values[i];
		if (parser->required[i] && !values[i])
			return kvp_reader_fail(
				parser->reader, "the request has no %s%s", field_names[i],
				is_first ? "; expected objects like {\"timestamp\": 0, "
					   "\"input_length\": 700, \"output_length\": 9, "
					   "\"hash_ids\": [0, 1]}, on lines or in one array" :
					   "");
		/* Only a part of it would be read. */
		if (json_is_string(values[i]) &&
		    strnlen(json_string_value(values[i]),
			    i == KVP_FIELD_IDS ? SIZE_MAX : VALUE_BYTES - 1) <
			    json_string_length(values[i]))
			return kvp_reader_fail(parser->reader, "%s is too long, or has a NUL",
					       field_names[i]);
		if (!parser->required[i] && values[i])
			return kvp_reader_fail(
				parser->reader,
				"the request has %s, but the one on line %llu has none",
				field_names[i], (unsigned long long)parser->reader->lines[0]);
	}
	return 0;
}

static int read_request(struct parser *parser, json_t *object)
{
	struct kvp_reader *reader = parser->reader;
	json_t *values[KVP_NR_FIELDS] = { 0 };
	uint32_t input_tokens = 0, output_tokens = 0;
	double time_s = 0;
	int err = find_fields(parser, object, values);

	if (!err && values[KVP_FIELD_TIME]) {
		struct value_text value = spell(values[KVP_FIELD_TIME]);

		err = kvp_times_read(reader, parser->times, field_names[KVP_FIELD_TIME],
				     kvp_field_trim(value.text), &time_s);
	}
	if (!err)
		err = read_tokens(reader, values, KVP_FIELD_INPUT, &input_tokens);
	if (!err)
		err = read_tokens(reader, values, KVP_FIELD_OUTPUT, &output_tokens);
	if (!err)
		err = read_ids(reader, values[KVP_FIELD_IDS]);
	return err ? err : kvp_reader_add_request(reader, time_s, input_tokens, output_tokens);
}

/* A string, a word or number, or else one character. A string ends with its line at the latest. */
static size_t token_len(const char *at)
{
	size_t len = 1;

	if (*at != '"')
		return kvp_max(strcspn(at, "{}[]\",: \t\n"), 1);
	while (at[len] && at[len] != '"' && at[len] != '\n')
		len += 1 + (at[len] == '\\' && at[len + 1]);
	return len + (at[len] == '"');
}

/* Large integers, and the words that Python writes for floats that JSON lacks. */
static bool needs_quotes(const char *token, size_t len)
{
	len -= *token == '-';
	token += *token == '-';
	return (len > MAX_SAFE_DIGITS && strspn(token, KVP_DIGITS) == len) ||
	       (len == 3 && !strncmp(token, "NaN", len)) ||
	       (len == 8 && !strncmp(token, "Infinity", len));
}

static int copy_token(struct parser *parser, size_t len)
{
	bool quoted = needs_quotes(parser->at, len);
	char *out = kvp_reader_grow(parser->reader, parser->object, &parser->object_room,
				    parser->object_len + len + 2, 1);

	if (!out)
		return -ENOMEM;
	parser->object = out;
	out += parser->object_len;
	out[0] = out[len + 1] = '"';
	memcpy(out + quoted, parser->at, len);
	parser->object_len += len + 2 * quoted;
	return 0;
}

static bool is_trailing_comma(const char *at)
{
	if (*at != ',')
		return false;
	at += 1 + strspn(at + 1, " \t\n");
	return *at == ']' || *at == '}';
}

/* Up to the brace that ends the object, or else the end of the file. */
static int copy_object(struct parser *parser, bool *closed)
{
	uint64_t depth = 0;
	int err = 0;

	parser->object_len = 0;
	do {
		size_t len = token_len(parser->at);

		depth += *parser->at == '{';
		depth -= *parser->at == '}';
		parser->line += *parser->at == '\n';
		if (!is_trailing_comma(parser->at))
			err = copy_token(parser, len);
		parser->at += len;
	} while (!err && depth && *parser->at);
	*closed = !depth;
	return err;
}

static int refuse_syntax(struct parser *parser, const json_error_t *error, bool closed)
{
	struct kvp_reader *reader = parser->reader;

	if (json_error_code(error) == json_error_out_of_memory)
		return kvp_fail(-ENOMEM, "out of memory for the trace");
	if (!closed)
		return kvp_reader_fail(reader,
				       "the request is cut short: it has no closing '}' (%s)",
				       error->text);
	reader->line += kvp_excess((uint64_t)error->line, 1);
	return kvp_reader_fail(reader, "not valid JSON: %s", error->text);
}

static int read_object(struct parser *parser)
{
	json_error_t error;
	json_t *object;
	bool closed;
	int err = copy_object(parser, &closed);

	if (err)
		return err;
	object = json_loadb(parser->object, parser->object_len,
			    JSON_REJECT_DUPLICATES | JSON_ALLOW_NUL, &error);
	if (!object)
		return refuse_syntax(parser, &error, closed);
	err = read_request(parser, object);
	json_decref(object);
	return err;
}

static int read_all(struct parser *parser)
{
	struct kvp_reader *reader = parser->reader;
	bool in_array = false;
	int err = 0;

	while (!err && *parser->at) {
		char next = *parser->at;

		if (!isspace((unsigned char)next))
			reader->line = parser->line;
		if (next == '{') {
			err = read_object(parser);
		} else if (kvp_reader_is_remark(parser->at)) {
			parser->at += strcspn(parser->at, "\n");
		} else if (next == (in_array ? ']' : '[')) {
			in_array = !in_array;
			parser->at++;
		} else if (isspace((unsigned char)next) || next == ',') {
			parser->line += next == '\n';
			parser->at++;
		} else {
			err = kvp_reader_fail(reader, "expected a request in braces, found '%.*s'",
					      (int)kvp_min(strcspn(parser->at, "\n"), 40),
					      parser->at);
		}
	}
	if (!err && in_array)
		return kvp_reader_fail(reader, "the array is cut short: it has no closing ']'");
	return err;
}

bool kvp_trace_starts_json(const char *text)
{
	text += strspn(text, " \t");
	if (*text != '[')
		return *text == '{';
	/* A title may be in brackets too. */
	text += 1 + strspn(text + 1, " \t");
	return !isalnum((unsigned char)*text);
}

int kvp_trace_parse_json(struct kvp_reader *reader, struct kvp_times *times, const char *text)
{
	struct parser parser = {
		.reader = reader,
		.times = times,
		.at = text,
		.line = reader->line,
		.required = { [KVP_FIELD_INPUT] = true, [KVP_FIELD_IDS] = true },
	};
	int err;

	times->unit_s = 1e-3;
	times->point_is_decimal = true;
	err = read_all(&parser);
	free(parser.object);
	return err;
}
