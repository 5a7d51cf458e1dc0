/* damage.c - the stored format, and values that are not as they were written. */
#include <endian.h>

#include "blockstore/checksum.h"
#include "tests/remote/fleet.h"

#define HEADER_BYTES 80

static uint64_t number_at(const char *data)
{
	uint64_t number;

	memcpy(&number, data, sizeof(number));
	return le64toh(number);
}

/* As docs/remote.md has it. */
START_TEST(test_keys_and_values_have_the_documented_format)
{
	redisReply *key, *value, *marker_key, *marker;
	const char *digest;

	server_start("");
	require(!put_one(machine_start(NULL, "")->space, KVP_BLOCKS_CHAIN, 7, 1, BLOCK_BYTES));
	await_condition(count_keys(server, BLOCK_KEYS));
	ck_assert_int_eq(redis_do(server, "DBSIZE"), 2);
	key = redis_ask(server, "KEYS " BLOCK_KEYS);
	marker_key = redis_ask(server, "KEYS " MARKER_KEYS);
	value = redis_ask(server, "GET %s", key->element[0]->str);
	marker = redis_ask(server, "GET %s", marker_key->element[0]->str);

	digest = strrchr(key->element[0]->str, ':') + 1;
	ck_assert_mem_eq(key->element[0]->str, marker_key->element[0]->str,
			 digest - 2 - key->element[0]->str);
	ck_assert_uint_eq(value->len, HEADER_BYTES + BLOCK_BYTES);
	ck_assert_mem_eq(value->str, "kvpb\1\0\0\0", 8);
	ck_assert_uint_eq(number_at(value->str + 8), BLOCK_BYTES);
	for (size_t i = 0; i < 32; i++)
		ck_assert_mem_eq(digest + 2 * i, ops_format("%02x", (uint8_t)value->str[16 + i]),
				 2);
	ck_assert_uint_eq(marker->len, 32);
	ck_assert_uint_eq(number_at(marker->str), 0);
	ck_assert_mem_eq(value->str + 48, marker->str + 8, 16);
	ck_assert_uint_eq(number_at(value->str + 64),
			  kvp_checksum(value->str + HEADER_BYTES, BLOCK_BYTES));
	ck_assert_uint_eq(number_at(value->str + 72), kvp_checksum(value->str, 72));
	ck_assert(pattern_is(value->str + HEADER_BYTES, BLOCK_BYTES, 7, 1));
	freeReplyObject(key);
	freeReplyObject(marker_key);
	freeReplyObject(value);
	freeReplyObject(marker);
}
END_TEST

enum harm {
	FLIP_MAGIC,
	FLIP_LENGTH,
	FLIP_DIGEST,
	FLIP_TOKEN,
	FLIP_CHECKSUM,
	FLIP_FIRST_BYTE,
	FLIP_LAST_BYTE,
	CUT_LAST_BYTE,
	CUT_TO_HEADER,
	CUT_IN_HEADER,
	LENGTHEN,
	SWAP_VALUE,
	SWAP_PAYLOAD,
	MAKE_LIST,
	NR_HARMS,
};

static void harm(enum harm kind, const char *key, const char *other_key)
{
	static const size_t places[] = {
		0, 8, 20, 50, 64, HEADER_BYTES, HEADER_BYTES + BLOCK_BYTES - 1
	};
	redisReply *value = redis_ask(server, "GET %s", key);
	redisReply *other = redis_ask(server, "GET %s", other_key);
	size_t len_bytes = value->len;

	if (kind <= FLIP_LAST_BYTE)
		value->str[places[kind]] ^= 1;
	else if (kind == CUT_LAST_BYTE)
		len_bytes--;
	else if (kind == CUT_TO_HEADER || kind == CUT_IN_HEADER)
		len_bytes = kind == CUT_TO_HEADER ? HEADER_BYTES : 30;
	else if (kind == LENGTHEN)
		len_bytes++;
	else if (kind == SWAP_VALUE)
		memcpy(value->str, other->str, len_bytes);
	else if (kind == SWAP_PAYLOAD)
		memcpy(value->str + HEADER_BYTES, other->str + HEADER_BYTES, BLOCK_BYTES);
	redis_do(server, "DEL %s", key);
	redis_do(server, kind == MAKE_LIST ? "LPUSH %s %b" : "SET %s %b", key, value->str,
		 len_bytes);
	freeReplyObject(value);
	freeReplyObject(other);
}

START_TEST(test_a_damaged_truncated_or_swapped_value_is_a_miss_and_is_replaced)
{
	struct machine *writer, *reader;
	redisReply *keys;

	server_start("");
	writer = machine_start(NULL, "");
	reader = machine_start(NULL, "");
	publish(writer, 0, 1);
	keys = redis_ask(server, "KEYS " BLOCK_KEYS);
	ck_assert_uint_eq(keys->elements, NR_BLOCKS);
	for (uint32_t kind = 0; kind < NR_HARMS; kind++) {
		harm(kind, keys->element[kind]->str, keys->element[NR_BLOCKS - 1]->str);
		ck_assert_msg(peek(reader, 0, 1) == NR_BLOCKS - 1, "harm %u", kind);
		ck_assert_uint_eq(figure(reader, "remote_checksum_errors"), kind + 1);
		publish(writer, 0, 1);
		ck_assert_msg(peek(reader, 0, 1) == NR_BLOCKS, "harm %u", kind);
	}
	freeReplyObject(keys);
}
END_TEST

START_TEST(test_a_lost_or_damaged_marker_takes_only_its_stripe)
{
	static const char *const harms[] = { "DEL %s", "SETRANGE %s 3 x", "APPEND %s x" };
	struct machine *writer, *reader;
	redisReply *keys;

	server_start("");
	writer = machine_start(NULL, "");
	reader = machine_start(NULL, "");
	publish(writer, 0, 1);
	keys = redis_ask(server, "KEYS " MARKER_KEYS);
	for (size_t i = 0; i < ARRAY_SIZE(harms); i++) {
		const char *key = keys->element[i]->str;
		uint32_t nr_in_stripe =
			count_keys(server, ops_format("%.*s:b:*", (int)strcspn(key, "}") + 1, key));

		ck_assert_uint_gt(nr_in_stripe, 0);
		redis_do(server, harms[i], key);
		ck_assert_uint_eq(peek(reader, 0, 1), NR_BLOCKS - nr_in_stripe);
		publish(writer, 0, 1);
		ck_assert_uint_eq(peek(reader, 0, 1), NR_BLOCKS);
	}
	freeReplyObject(keys);
}
END_TEST

void add_remote_damage_tests(TCase *tcase)
{
	tcase_add_test(tcase, test_keys_and_values_have_the_documented_format);
	tcase_add_test(tcase, test_a_damaged_truncated_or_swapped_value_is_a_miss_and_is_replaced);
	tcase_add_test(tcase, test_a_lost_or_damaged_marker_takes_only_its_stripe);
}
