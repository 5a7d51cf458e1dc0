/* slots.c - read what a cluster says about its slots. */
#include "daemon/remote/slots.h"

#include <string.h>

/* CRC-16/XMODEM. Only the stripes' tags are ever hashed, once, so it needs no table. */
uint16_t kvp_slot_of_tag(const char *tag)
{
	uint16_t crc = 0;

	for (; *tag; tag++) {
		crc ^= (uint8_t)*tag << 8;
		for (int bit = 0; bit < 8; bit++)
			crc = crc & 0x8000 ? crc << 1 ^ 0x1021 : crc << 1;
	}
	return crc % KVP_NR_SLOTS;
}

bool kvp_error_is(const char *error, const char *code)
{
	size_t len_bytes = strcspn(error, " ");

	return len_bytes == strlen(code) && !memcmp(error, code, len_bytes);
}

static bool set_endpoint(struct kvp_node_name *out, const char *host, size_t len_bytes,
			 long long port)
{
	if (len_bytes > 2 && *host == '[' && host[len_bytes - 1] == ']') {
		host++;
		len_bytes -= 2;
	}
	if ((len_bytes && !kvp_is_host(host, len_bytes)) || port < 1 || port > UINT16_MAX)
		return false;
	*out = (struct kvp_node_name){ .port = port };
	memcpy(out->host, host, len_bytes);
	return true;
}

bool kvp_redirect_parse(const char *error, struct kvp_redirect *out)
{
	const char *slot = strchr(error, ' '), *host = slot ? strchr(++slot, ' ') : NULL;
	const char *colon = host ? strrchr(++host, ':') : NULL;
	uint32_t number, port;

	out->is_final = kvp_error_is(error, "MOVED");
	if (!colon || !(out->is_final || kvp_error_is(error, "ASK")) ||
	    !kvp_parse_decimal(slot, host - 1 - slot, KVP_NR_SLOTS - 1, &number) ||
	    !kvp_parse_decimal(colon + 1, strlen(colon + 1), UINT16_MAX, &port))
		return false;
	out->slot = number;
	return set_endpoint(&out->to, host, colon - host, port);
}

static bool is_array(const redisReply *reply, size_t min_elements)
{
	return reply->type == REDIS_REPLY_ARRAY && reply->elements >= min_elements;
}

static bool is_slot(const redisReply *reply)
{
	return reply->type == REDIS_REPLY_INTEGER && reply->integer >= 0 &&
	       reply->integer < KVP_NR_SLOTS;
}

bool kvp_slot_range_parse(const redisReply *reply, struct kvp_slot_range *out)
{
	const redisReply *host, *port;

	if (!is_array(reply, 3) || !is_slot(reply->element[0]) || !is_slot(reply->element[1]) ||
	    !is_array(reply->element[2], 2))
		return false;
	out->first = reply->element[0]->integer;
	out->last = reply->element[1]->integer;
	host = reply->element[2]->element[0];
	port = reply->element[2]->element[1];
	if (out->first > out->last || port->type != REDIS_REPLY_INTEGER)
		return false;
	if (host->type == REDIS_REPLY_NIL)
		return set_endpoint(&out->primary, "", 0, port->integer);
	return host->type == REDIS_REPLY_STRING &&
	       set_endpoint(&out->primary, host->str, host->len, port->integer);
}
