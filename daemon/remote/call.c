/* call.c - spell commands. A payload is sent from where it lies, which hiredis cannot do. */
#include "daemon/remote/call.h"

#include <inttypes.h>
#include <stdio.h>

#include "daemon/remote/nodes.h"

static void add_length(struct kvp_call *call, char type, uint64_t length)
{
	call->text_bytes +=
		snprintf(call->text + call->text_bytes, sizeof(call->text) - call->text_bytes,
			 "%c%" PRIu64 "\r\n", type, length);
}

static void add_word(struct kvp_call *call, const char *word)
{
	call->text_bytes +=
		snprintf(call->text + call->text_bytes, sizeof(call->text) - call->text_bytes,
			 "$%zu\r\n%s\r\n", strlen(word), word);
}

static void add_number(struct kvp_call *call, uint64_t number)
{
	char word[24];

	snprintf(word, sizeof(word), "%" PRIu64, number);
	add_word(call, word);
}

static void begin(struct kvp_call *call, uint32_t nr_words, const char *verb,
		  const struct kvp_server_key *key)
{
	*call = (struct kvp_call){ .slot = key->slot, .node = KVP_NO_NODE };
	add_length(call, '*', nr_words);
	add_word(call, verb);
	add_word(call, key->text);
}

void kvp_call_on_key(struct kvp_call *call, const char *verb, const struct kvp_server_key *key)
{
	begin(call, 2, verb, key);
}

void kvp_call_read(struct kvp_call *call, const struct kvp_server_key *key, uint64_t offset_bytes,
		   void *sink, uint32_t len_bytes)
{
	begin(call, 4, "GETRANGE", key);
	add_number(call, offset_bytes);
	add_number(call, offset_bytes + len_bytes - 1);
	call->sink = sink;
	call->sink_bytes = len_bytes;
}

void kvp_call_write(struct kvp_call *call, const char *verb, const struct kvp_server_key *key,
		    const void *payload, uint64_t len_bytes)
{
	begin(call, 3, verb, key);
	add_length(call, '$', len_bytes);
	call->payload = payload;
	call->payload_bytes = len_bytes;
}

static void begin_check(struct kvp_call *call, uint32_t nr_words, const char *verb, int node)
{
	*call = (struct kvp_call){ .node = node, .is_check = true };
	add_length(call, '*', nr_words);
	add_word(call, verb);
}

void kvp_call_ping(struct kvp_call *call, int node)
{
	begin_check(call, 1, "PING", node);
}

void kvp_call_slots(struct kvp_call *call, int node)
{
	begin_check(call, 2, "CLUSTER", node);
	add_word(call, "SLOTS");
}
