/* test.h - assertions and small helpers for every suite. */
#ifndef KVP_TESTS_SUPPORT_TEST_H
#define KVP_TESTS_SUPPORT_TEST_H

#include <errno.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "base/random.h"
#include "base/util.h"
#include "tests/suites.h"

/* A passing ck_assert() makes a system call, which is too slow for inner loops. */
#define require_msg(condition, ...) \
	do { \
		if (!(condition)) { \
			ck_abort_msg(__VA_ARGS__); \
			abort(); \
		} \
	} while (0)
#define require(condition) require_msg(condition, "%s", #condition)

#define require_ok(call) \
	do { \
		int result_ = (call); \
		require_msg(!result_, "%s gave %d: %s", #call, result_, kvp_error_message()); \
	} while (0)

/* The call fails with @err, and its message names @cause. */
#define require_error(call, err, cause) \
	do { \
		int result_ = (call); \
		require_msg(result_ == (err) && strstr(kvp_error_message(), cause), \
			    "%s gave %d: %s", #call, result_, kvp_error_message()); \
	} while (0)

static inline void *test_alloc(size_t count, size_t size)
{
	void *block = calloc(count + 1, size);

	require(block);
	return block;
}

/* A folder on a real file system. */
static inline const char *test_dir(void)
{
	const char *dir = getenv("KVP_TEST_DIR");

	return dir ? dir : "build/scratch";
}

static inline uint64_t test_setting(const char *name, uint64_t otherwise)
{
	const char *text = getenv(name);

	return text && *text ? strtoull(text, NULL, 10) : otherwise;
}

/* KVP_TEST_LONG=N runs each seeded test in N rounds, each with seeds of its own. */
static inline int test_nr_rounds(void)
{
	return (int)kvp_max(test_setting("KVP_TEST_LONG", 1), 1);
}

/* Check names a failure by its index. 7002 is index 2 with KVP_TEST_SEED raised by 7. */
#define TEST_ROUND_INDEXES 1000

__attribute__((weak)) int test_round;

/* KVP_TEST_SEED runs other seeds than CI's. */
static inline uint64_t test_seed(int index)
{
	return kvp_mix64((test_setting("KVP_TEST_SEED", 0) + test_round) * TEST_ROUND_INDEXES +
			 index);
}

/* START_TEST() for a test that is added with test_add_seeded(). */
#define START_SEEDED_TEST(name) \
	static void name##_round(int _i); \
	START_TEST(name) \
	{ \
		test_round = _i / TEST_ROUND_INDEXES; \
		name##_round(_i % TEST_ROUND_INDEXES); \
	} \
	static void name##_round(int _i __attribute__((unused)))

/* tcase_add_loop_test() for each round. CK_INCLUDE_TAGS=seeded picks the cases that have such. */
static inline void test_add_seeded(TCase *tcase, const TTest *test, int first, int end)
{
	tcase_set_tags(tcase, "seeded");
	for (int round = 0; round < test_nr_rounds(); round++)
		tcase_add_loop_test(tcase, test, round * TEST_ROUND_INDEXES + first,
				    round * TEST_ROUND_INDEXES + end);
}

static inline TCase *test_case(Suite *suite, const char *name)
{
	TCase *tcase = tcase_create(name);

	suite_add_tcase(suite, tcase);
	return tcase;
}

#endif
