/* json.c - Mooncake's traces: a JSON object for each request. */
#include <jansson.h>
#include <string.h>

#include "tools/trace/reader.h"

static int add(struct kvp_reader *reader, const json_t *object)
{
	json_t *ids = json_object_get(object, "hash_ids");
	json_t *input = json_object_get(object, "input_length");
	int err = 0;

	if (!json_is_array(ids) || !json_is_integer(input))
		return kvp_reader_fail(reader, "a request needs input_length and hash_ids");
	for (size_t i = 0; !err && i < json_array_size(ids); i++) {
		json_int_t id = json_integer_value(json_array_get(ids, i));

		err = kvp_reader_add_block(reader, &id, sizeof(id));
	}
	if (err)
		return err;
	return kvp_reader_add_request(
		reader, json_number_value(json_object_get(object, "timestamp")) / 1000,
		(uint32_t)json_integer_value(input),
		(uint32_t)json_integer_value(json_object_get(object, "output_length")));
}

int kvp_trace_parse_json(struct kvp_reader *reader, char *text)
{
	int err = 0;

	for (char *line; !err && (line = strsep(&text, "\n"));) {
		json_error_t error;
		json_t *object;

		reader->line++;
		if (!*line)
			continue;
		object = json_loads(line, 0, &error);
		err = object ? add(reader, object) : kvp_reader_fail(reader, "%s", error.text);
		json_decref(object);
	}
	return err;
}
