/* trace.h - a file of requests to a model, read into memory. docs/traces.md has the formats. */
#ifndef KVP_TOOLS_TRACE_TRACE_H
#define KVP_TOOLS_TRACE_TRACE_H

#include <stdbool.h>
#include <stdint.h>

#include "base/error.h"

#define KVP_TRACE_BLOCK_TOKENS 512
#define KVP_TRACE_MAX_NOTES 4

struct kvp_trace_request {
	double time_s; /* since the earliest request; 0 in a trace without times */
	uint64_t first_block; /* its place in the trace's blocks */
	uint32_t nr_blocks; /* of its prompt; may be 0 */
	uint32_t input_tokens;
	uint32_t output_tokens;
	bool ends_partial; /* its last block has fewer tokens than the others */
};

/*
 * Block ids count from 0 in order of first use. Each names its whole prefix: it
 * always follows the same ids, and so is never twice in one request.
 */
struct kvp_trace {
	struct kvp_trace_request *requests; /* [nr_requests], in the file's order */
	uint32_t *blocks; /* [nr_blocks]: the ids of each request in turn */
	uint64_t nr_requests; /* at least 1 */
	uint64_t nr_blocks;
	uint32_t nr_distinct; /* every id is below this */
	uint32_t max_request_blocks;
	uint32_t block_tokens;
	double duration_s;
	/* The file does not say what prompts share, so each has been given blocks of its own. */
	bool lengths_only;
	/* What the user should be told of how it was read. */
	uint32_t nr_notes;
	char notes[KVP_TRACE_MAX_NOTES][KVP_MESSAGE_BYTES];
};

/*
 * Reads @path, or standard input for "-". With @block_tokens 0 it takes the power of two that
 * fits the file's lengths and ids, preferring KVP_TRACE_BLOCK_TOKENS. Every error but -ENOMEM
 * is bad input, and kvp_error_message() then names the file, the line and the cause.
 */
int kvp_trace_read(const char *path, uint32_t block_tokens, struct kvp_trace *trace);
void kvp_trace_free(struct kvp_trace *trace);

/* Prints the notes on stderr, as "kvpager COMMAND: ...". */
void kvp_trace_print_notes(const struct kvp_trace *trace, const char *command);

static inline const uint32_t *kvp_trace_blocks(const struct kvp_trace *trace,
					       const struct kvp_trace_request *request)
{
	return trace->blocks + request->first_block;
}

#endif
