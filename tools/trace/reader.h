/* reader.h - what the parsers of each format share while they build a trace. */
#ifndef KVP_TOOLS_TRACE_READER_H
#define KVP_TOOLS_TRACE_READER_H

#include <errno.h>
#include <stddef.h>

#include "tools/trace/trace.h"

struct kvp_prefix_slot;

struct kvp_reader {
	const char *name; /* of the file, for messages */
	uint64_t line; /* where the request that is being read begins; 0: no line is to blame */
	struct kvp_trace *trace;
	uint64_t *lines; /* [nr_requests] */
	uint64_t room_lines, room_requests, room_blocks;
	uint64_t first_block; /* of the request that is being read */
	struct kvp_prefix_slot *slots; /* [nr_slots], a power of two */
	uint64_t nr_slots;
};

__attribute__((format(printf, 2, 3))) void kvp_reader_blame(const struct kvp_reader *reader,
							    const char *format, ...);

/* As kvp_fail(-EINVAL, ...), after the file's name and the line. */
#define kvp_reader_fail(...) (kvp_reader_blame(__VA_ARGS__), -EINVAL)

/* Adds a note to the trace, likewise. */
__attribute__((format(printf, 2, 3))) void kvp_reader_note(struct kvp_reader *reader,
							   const char *format, ...);

/* Whether a comment or a Markdown fence starts at @text, and takes the rest of its line. */
bool kvp_reader_is_remark(const char *text);

/* Returns @array with room for @nr_items; or NULL, with a message, and it stays as it was. */
void *kvp_reader_grow(const struct kvp_reader *reader, void *array, uint64_t *room,
		      uint64_t nr_items, size_t item_bytes);

/* Continues the present request's prompt with the block that the file calls @id. */
int kvp_reader_add_block(struct kvp_reader *reader, const void *id, size_t len_bytes);

/* The same with @nr_blocks that no other request has. */
int kvp_reader_add_new_blocks(struct kvp_reader *reader, uint64_t nr_blocks);

/* Ends the present request. @time_s may count from any origin. */
int kvp_reader_add_request(struct kvp_reader *reader, double time_s, uint32_t input_tokens,
			   uint32_t output_tokens);

/* Frees all but the trace. */
void kvp_reader_free(struct kvp_reader *reader);

#endif
