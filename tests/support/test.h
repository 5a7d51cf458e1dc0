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

/* KVP_TEST_SEED runs other seeds than CI's. */
static inline uint64_t test_seed(int index)
{
	const char *base = getenv("KVP_TEST_SEED");

	return kvp_mix64((base ? strtoull(base, NULL, 10) * 1000 : 0) + index);
}

static inline TCase *test_case(Suite *suite, const char *name)
{
	TCase *tcase = tcase_create(name);

	suite_add_tcase(suite, tcase);
	return tcase;
}

#endif
