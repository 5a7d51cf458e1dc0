/* formats.h - the parsers. Their @text is as kvp_source_read() gives it, from reader->line on. */
#ifndef KVP_TOOLS_TRACE_FORMATS_H
#define KVP_TOOLS_TRACE_FORMATS_H

#include "tools/trace/times.h"

/* Whether the format begins with the first line of @text. */
bool kvp_trace_starts_json(const char *text);
bool kvp_trace_starts_table(const char *text);

int kvp_trace_parse_json(struct kvp_reader *reader, struct kvp_times *times, const char *text);

/* Cuts up @text. */
int kvp_trace_parse_table(struct kvp_reader *reader, struct kvp_times *times, char *text);

#endif
