/* fields.h - the names and values of a request's fields, which are alike in all formats. */
#ifndef KVP_TOOLS_TRACE_FIELDS_H
#define KVP_TOOLS_TRACE_FIELDS_H

#include "tools/trace/reader.h"

#define KVP_DIGITS "0123456789"

enum kvp_field {
	KVP_FIELD_TIME,
	KVP_FIELD_INPUT,
	KVP_FIELD_OUTPUT,
	KVP_FIELD_IDS,
	KVP_NR_FIELDS,
};

/* Which field a key or a column's heading names; KVP_NR_FIELDS for none. */
enum kvp_field kvp_field_named(const char *name);

/* Cuts the spaces off both ends, in place. */
char *kvp_field_trim(char *text);

/* What a field's earlier values and its file say about one such as "1.000". */
struct kvp_number_style {
	bool point_is_decimal;
	bool saw_no_decimals;
};

/* These fail with the line, the field's @name and its value. */
int kvp_field_tokens(const struct kvp_reader *reader, const char *name, const char *text,
		     struct kvp_number_style *style, uint32_t *nr_tokens);

/* Adds a block to the present request. An id reads the same as a number and as a string. */
int kvp_field_id(struct kvp_reader *reader, const char *name, const char *text, size_t len);

/* Adds those of a list such as "[1, 2, 3]". */
int kvp_field_ids(struct kvp_reader *reader, const char *name, const char *text);

/* A number with any usual marks. "1,234" has decimals, unless @point_is_decimal. */
bool kvp_field_real(const char *text, bool point_is_decimal, double *value);

#endif
