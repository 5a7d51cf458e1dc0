/* table.c - Azure's traces: a header, then a row for each request. */
#include <stdlib.h>
#include <string.h>

#include "base/util.h"
#include "tools/trace/fields.h"
#include "tools/trace/formats.h"

#define MAX_COLUMNS 256
#define MAX_HEADER_BYTES 8192
#define SEPARATORS ",;\t| "

struct row {
	char *cells[MAX_COLUMNS];
	size_t nr_cells;
	size_t nr_filled; /* up to the last that is not empty */
	uint64_t nr_lines;
	bool open_quote;
};

struct header {
	struct row row;
	int columns[KVP_NR_FIELDS]; /* -1: it has none */
	int repeated; /* a column whose field an earlier one has, or 0 */
};

struct parser {
	struct kvp_reader *reader;
	struct kvp_times *times;
	char separator;
	struct header header;
	size_t max_cells; /* 0 until the first row */
	struct kvp_number_style styles[KVP_NR_FIELDS];
};

/* Unquotes in place, and returns what follows the closing quote. */
static char *unquote(char *in, char **out, struct row *row)
{
	for (in++; *in; in++) {
		if (*in == '"' && *++in != '"')
			return in;
		row->nr_lines += *in == '\n';
		*(*out)++ = *in;
	}
	row->open_quote = true;
	return in;
}

/* Where spaces separate, the one between a date and its time of day does not. */
static bool ends_cell(const char *cell, const char *at, char separator)
{
	if (*at != separator)
		return !*at || *at == '\n';
	return separator != ' ' || strspn(at + 1, KVP_DIGITS) != 2 || at[3] != ':' ||
	       strspn(cell, KVP_DIGITS) >= (size_t)(at - cell);
}

/* Cuts the first row off @text, and returns the rest. */
static char *split_row(char *text, char separator, struct row *row)
{
	char end;

	row->nr_cells = row->nr_filled = 0;
	row->nr_lines = 1;
	row->open_quote = false;
	do {
		char *cell = text + strspn(text, " "), *out = cell;

		text = *cell == '"' ? unquote(cell, &out, row) : cell;
		while (!ends_cell(cell, text, separator))
			*out++ = *text++;
		end = *text;
		text += end != '\0';
		*out = '\0';
		cell = kvp_field_trim(cell);
		if (row->nr_cells < MAX_COLUMNS)
			row->cells[row->nr_cells] = cell;
		row->nr_cells++;
		if (*cell)
			row->nr_filled = row->nr_cells;
	} while (end == separator);
	return text;
}

/* Returns how many fields the header's row names; 0 if a prompt's length is not among them. */
static int find_columns(struct header *header)
{
	int nr_found = 0;

	header->repeated = 0;
	for (int i = 0; i < KVP_NR_FIELDS; i++)
		header->columns[i] = -1;
	for (int i = 0; i < (int)kvp_min(header->row.nr_cells, MAX_COLUMNS); i++) {
		enum kvp_field field = kvp_field_named(header->row.cells[i]);

		if (field == KVP_NR_FIELDS)
			continue;
		if (header->columns[field] >= 0) {
			header->repeated = i;
		} else {
			header->columns[field] = i;
			nr_found++;
		}
	}
	return header->columns[KVP_FIELD_INPUT] < 0 ? 0 : nr_found;
}

/* The one under which the first line of @text names most fields; 0 if it is not a header. */
static char find_separator(const char *text)
{
	size_t len = kvp_min(strcspn(text, "\n"), MAX_HEADER_BYTES - 1);
	char line[MAX_HEADER_BYTES], best = 0;
	struct header header;
	int most = 0;

	for (const char *separator = SEPARATORS; *separator; separator++) {
		int nr_found;

		memcpy(line, text, len);
		line[len] = '\0';
		split_row(line, *separator, &header.row);
		nr_found = find_columns(&header);
		/* A title may mention one field among its words. */
		if (nr_found > most && (*separator != ' ' || nr_found > 1)) {
			most = nr_found;
			best = *separator;
		}
	}
	return best;
}

bool kvp_trace_starts_table(const char *text)
{
	return find_separator(text);
}

static int adopt_header(struct parser *parser, const struct header *header)
{
	struct kvp_trace *trace = parser->reader->trace;
	bool lengths_only = header->columns[KVP_FIELD_IDS] < 0;

	if (header->repeated)
		return kvp_reader_fail(parser->reader,
				       "column %d, '%.40s', means the same as an earlier one",
				       header->repeated + 1, header->row.cells[header->repeated]);
	if (header->row.nr_filled > MAX_COLUMNS)
		kvp_reader_note(parser->reader, "only the first %d of its %zu columns are read",
				MAX_COLUMNS, header->row.nr_filled);
	if (header->columns[KVP_FIELD_OUTPUT] < 0 && lengths_only)
		return kvp_reader_fail(
			parser->reader, "the header has no GeneratedTokens column%s",
			header->row.nr_filled > MAX_COLUMNS ? " among the first 256" : "");
	if (trace->nr_requests && lengths_only != trace->lengths_only)
		return kvp_reader_fail(parser->reader, "only one of two headers has hash_ids");
	parser->header = *header;
	parser->max_cells = 0;
	trace->lengths_only = lengths_only;
	if (!trace->nr_requests)
		parser->times->unit_s = lengths_only ? 1 : 1e-3;
	return 0;
}

/* A cell too many means that the ones before it may be in the wrong columns. */
static int check_width(struct parser *parser, const struct row *row)
{
	const struct header *header = &parser->header;

	if (!parser->max_cells)
		parser->max_cells = kvp_max(row->nr_cells, header->row.nr_cells);
	if (row->nr_filled > header->row.nr_filled ||
	    (row->nr_cells > parser->max_cells && parser->separator != ' '))
		return kvp_reader_fail(parser->reader,
				       "%zu fields, but the header has %zu; a value that contains "
				       "the separator needs quotes",
				       row->nr_cells, header->row.nr_cells);
	for (int i = 0; i < KVP_NR_FIELDS; i++)
		if (header->columns[i] >= (int)kvp_min(row->nr_cells, MAX_COLUMNS))
			return kvp_reader_fail(
				parser->reader,
				"the row is cut short, or has another separator: %zu "
				"of %zu fields, and no %.40s",
				row->nr_cells, header->row.nr_filled,
				header->row.cells[header->columns[i]]);
	return 0;
}

static int read_tokens(struct parser *parser, const struct row *row, enum kvp_field field,
		       uint32_t *nr_tokens)
{
	int column = parser->header.columns[field];

	if (column < 0)
		return 0;
	return kvp_field_tokens(parser->reader, parser->header.row.cells[column],
				row->cells[column], &parser->styles[field], nr_tokens);
}

static int read_request(struct parser *parser, const struct row *row)
{
	struct kvp_reader *reader = parser->reader;
	char *const *names = parser->header.row.cells;
	int time = parser->header.columns[KVP_FIELD_TIME];
	int ids = parser->header.columns[KVP_FIELD_IDS];
	uint32_t input_tokens = 0, output_tokens = 0;
	double time_s = 0;
	int err = check_width(parser, row);

	if (!err && time >= 0)
		err = kvp_times_read(reader, parser->times, names[time], row->cells[time], &time_s);
	if (!err)
		err = read_tokens(parser, row, KVP_FIELD_INPUT, &input_tokens);
	if (!err)
		err = read_tokens(parser, row, KVP_FIELD_OUTPUT, &output_tokens);
	if (!err && ids >= 0)
		err = kvp_field_ids(reader, names[ids], row->cells[ids]);
	else if (!err)
		err = kvp_reader_add_new_blocks(
			reader, kvp_div_up(input_tokens, reader->trace->block_tokens));
	return err ? err : kvp_reader_add_request(reader, time_s, input_tokens, output_tokens);
}

static bool is_totals(const struct row *row)
{
	static const char *const words[] = { "total", "totals", "sum", "grand total" };

	for (size_t i = 0; i < ARRAY_SIZE(words); i++)
		if (!strcasecmp(row->cells[0], words[i]))
			return true;
	return false;
}

/* The line under the header of a Markdown or SQL table. */
static bool is_rule(const char *text)
{
	size_t len = strspn(text, "-=+:|" SEPARATORS);

	return (!text[len] || text[len] == '\n') && memmem(text, len, "---", 3);
}

/* @next holds the row, which may be a header again where files were joined. */
static int read_row(struct parser *parser, struct header *next)
{
	if (next->row.open_quote)
		return kvp_reader_fail(parser->reader, "a quote is opened and never closed");
	if (!next->row.nr_filled)
		return 0;
	if (find_columns(next) > 1 || !parser->header.row.nr_cells)
		return adopt_header(parser, next);
	if (!is_totals(&next->row))
		return read_request(parser, &next->row);
	kvp_reader_note(parser->reader, "skipped as a row of totals");
	return 0;
}

int kvp_trace_parse_table(struct kvp_reader *reader, struct kvp_times *times, char *text)
{
	struct parser parser = { .reader = reader, .times = times };
	struct header next;
	int err = 0;

	parser.separator = find_separator(text);
	times->point_is_decimal = parser.separator == ',';
	for (int i = 0; i < KVP_NR_FIELDS; i++)
		parser.styles[i].point_is_decimal = times->point_is_decimal;
	while (!err && *text) {
		if (parser.header.row.nr_cells && (kvp_reader_is_remark(text) || is_rule(text)))
			text += strcspn(text, "\n");
		text = split_row(text, parser.separator, &next.row);
		err = read_row(&parser, &next);
		reader->line += next.row.nr_lines;
	}
	if (!err && times->kind == KVP_TIME_NUMBER && times->unit_s == 1) {
		reader->line = 0;
		kvp_reader_note(reader, "its times are plain numbers, read as seconds");
	}
	return err;
}
