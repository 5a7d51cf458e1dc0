/* reader.c - collect a trace's requests, giving each distinct prefix the next id. */
#include "tools/trace/reader.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define XXH_INLINE_ALL
#include <xxhash.h>

#include "base/random.h"
#include "base/util.h"

/* The depth in a stamp has 24 bits. */
#define MAX_REQUEST_BLOCKS ((1u << 24) - 1)
#define MAX_DISTINCT (UINT32_MAX - 1)

/* A prefix is known by 96 bits of hash, so that a billion have a collision once in 10^11. */
struct kvp_prefix_slot {
	uint64_t hash;
	uint32_t check;
	uint32_t id_plus_one; /* 0: the slot is free */
};

__attribute__((format(printf, 3, 0))) static void
locate(char *message, const struct kvp_reader *reader, const char *format, va_list args)
{
	char cause[KVP_MESSAGE_BYTES - 200];
	size_t len = strlen(reader->name);
	/* The end of a long path says most, and the cause must fit. */
	const char *name = reader->name + kvp_excess(len, 160);
	const char *dots = name == reader->name ? "" : "...";

	vsnprintf(cause, sizeof(cause), format, args);
	if (reader->line)
		snprintf(message, KVP_MESSAGE_BYTES, "%s%.160s, line %" PRIu64 ": %s", dots, name,
			 reader->line, cause);
	else
		snprintf(message, KVP_MESSAGE_BYTES, "%s%.160s: %s", dots, name, cause);
}

void kvp_reader_blame(const struct kvp_reader *reader, const char *format, ...)
{
	char message[KVP_MESSAGE_BYTES];
	va_list args;

	va_start(args, format);
	locate(message, reader, format, args);
	va_end(args);
	kvp_error_set("%s", message);
}

void kvp_reader_note(struct kvp_reader *reader, const char *format, ...)
{
	struct kvp_trace *trace = reader->trace;
	va_list args;

	if (trace->nr_notes == KVP_TRACE_MAX_NOTES)
		return;
	va_start(args, format);
	locate(trace->notes[trace->nr_notes++], reader, format, args);
	va_end(args);
}

static int out_of_memory(const struct kvp_reader *reader)
{
	kvp_reader_blame(reader, "out of memory; try the first part of the trace");
	return -ENOMEM;
}

bool kvp_reader_is_remark(const char *text)
{
	/* Not any '#': a spreadsheet's errors start with one. */
	return !strncmp(text, "# ", 2) || !strncmp(text, "//", 2) || !strncmp(text, "```", 3);
}

void *kvp_reader_grow(const struct kvp_reader *reader, void *array, uint64_t *room,
		      uint64_t nr_items, size_t item_bytes)
{
	uint64_t wanted = kvp_max(nr_items + nr_items / 2, 1024);

	if (array && nr_items <= *room)
		return array;
	array = reallocarray(array, wanted, item_bytes);
	if (array)
		*room = wanted;
	else
		out_of_memory(reader);
	return array;
}

static struct kvp_prefix_slot *slot_find(struct kvp_prefix_slot *slots, uint64_t nr_slots,
					 const struct kvp_prefix_slot *wanted)
{
	for (uint64_t at = wanted->hash;; at++) {
		struct kvp_prefix_slot *slot = &slots[at & (nr_slots - 1)];

		if (!slot->id_plus_one ||
		    (slot->hash == wanted->hash && slot->check == wanted->check))
			return slot;
	}
}

static int slots_reserve(struct kvp_reader *reader)
{
	uint64_t nr_slots = kvp_max(2 * reader->nr_slots, 1024);
	struct kvp_prefix_slot *slots;

	if (reader->trace->nr_distinct < reader->nr_slots / 4 * 3)
		return 0;
	slots = calloc(nr_slots, sizeof(*slots));
	if (!slots)
		return out_of_memory(reader);
	for (uint64_t i = 0; i < reader->nr_slots; i++)
		if (reader->slots[i].id_plus_one)
			*slot_find(slots, nr_slots, &reader->slots[i]) = reader->slots[i];
	free(reader->slots);
	reader->slots = slots;
	reader->nr_slots = nr_slots;
	return 0;
}

static int blocks_reserve(struct kvp_reader *reader, uint64_t nr_more)
{
	struct kvp_trace *trace = reader->trace;
	uint32_t *blocks;

	if (trace->nr_blocks - reader->first_block + nr_more > MAX_REQUEST_BLOCKS)
		return kvp_reader_fail(reader, "the prompt has more than %u blocks",
				       MAX_REQUEST_BLOCKS);
	if (trace->nr_distinct + nr_more > MAX_DISTINCT)
		return kvp_reader_fail(reader, "the trace has more than %u distinct blocks",
				       MAX_DISTINCT);
	blocks = kvp_reader_grow(reader, trace->blocks, &reader->room_blocks,
				 trace->nr_blocks + nr_more, sizeof(*blocks));
	if (!blocks)
		return -ENOMEM;
	trace->blocks = blocks;
	return 0;
}

int kvp_reader_add_block(struct kvp_reader *reader, const void *id, size_t len_bytes)
{
	struct kvp_trace *trace = reader->trace;
	struct kvp_prefix_slot wanted, *slot;
	uint64_t parent = 0;
	XXH128_hash_t hash;
	int err = blocks_reserve(reader, 1);

	if (!err)
		err = slots_reserve(reader);
	if (err)
		return err;
	/* Some traces name a block by its own tokens alone, but its KV depends on all before. */
	if (trace->nr_blocks > reader->first_block)
		parent = trace->blocks[trace->nr_blocks - 1] + UINT64_C(1);
	hash = XXH3_128bits_withSeed(id, len_bytes, kvp_mix64(parent));
	wanted = (struct kvp_prefix_slot){ hash.low64, (uint32_t)hash.high64,
					   trace->nr_distinct + 1 };
	slot = slot_find(reader->slots, reader->nr_slots, &wanted);
	if (!slot->id_plus_one) {
		*slot = wanted;
		trace->nr_distinct++;
	}
	trace->blocks[trace->nr_blocks++] = slot->id_plus_one - 1;
	return 0;
}

int kvp_reader_add_new_blocks(struct kvp_reader *reader, uint64_t nr_blocks)
{
	struct kvp_trace *trace = reader->trace;
	int err = blocks_reserve(reader, nr_blocks);

	for (uint64_t i = 0; !err && i < nr_blocks; i++)
		trace->blocks[trace->nr_blocks++] = trace->nr_distinct++;
	return err;
}

int kvp_reader_add_request(struct kvp_reader *reader, double time_s, uint32_t input_tokens,
			   uint32_t output_tokens)
{
	struct kvp_trace *trace = reader->trace;
	uint32_t nr_blocks = (uint32_t)(trace->nr_blocks - reader->first_block);
	struct kvp_trace_request *requests;
	uint64_t *lines;

	requests = kvp_reader_grow(reader, trace->requests, &reader->room_requests,
				   trace->nr_requests + 1, sizeof(*requests));
	if (!requests)
		return -ENOMEM;
	trace->requests = requests;
	lines = kvp_reader_grow(reader, reader->lines, &reader->room_lines, trace->nr_requests + 1,
				sizeof(*lines));
	if (!lines)
		return -ENOMEM;
	reader->lines = lines;

	lines[trace->nr_requests] = reader->line;
	requests[trace->nr_requests++] = (struct kvp_trace_request){
		.time_s = time_s,
		.first_block = reader->first_block,
		.nr_blocks = nr_blocks,
		.input_tokens = input_tokens,
		.output_tokens = output_tokens,
	};
	trace->max_request_blocks = (uint32_t)kvp_max(trace->max_request_blocks, nr_blocks);
	reader->first_block = trace->nr_blocks;
	/* Even a trace of empty prompts has an array to point into. */
	return blocks_reserve(reader, 0);
}

void kvp_reader_free(struct kvp_reader *reader)
{
	free(reader->lines);
	free(reader->slots);
}
