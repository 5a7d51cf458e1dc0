/* source.h - a file's bytes as text. */
#ifndef KVP_TOOLS_TRACE_SOURCE_H
#define KVP_TOOLS_TRACE_SOURCE_H

#include "tools/trace/reader.h"

/* All of @path, or of standard input for "-", in UTF-8 with "\n" between lines. To be freed. */
int kvp_source_read(struct kvp_reader *reader, const char *path, char **text);

#endif
