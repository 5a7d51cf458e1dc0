/* policy.c - read policy strings: NAME or NAME:key=value,key=value. */
#include <string.h>
#include <strings.h>

#include "base/util.h"
#include "pager/abi.h"

#define BLANKS " \t\r\n"

int kvp_policy_check(const char *policy)
{
	const char *name, *rest;
	size_t name_len;

	if (!policy)
		return 0;
	name = policy + strspn(policy, BLANKS);
	name_len = strcspn(name, ":" BLANKS);
	rest = name + name_len + strspn(name + name_len, BLANKS);
	if (name_len != strlen("exact") || strncasecmp(name, "exact", name_len) != 0 ||
	    (*rest && *rest != ':'))
		return kvp_fail(-EINVAL, "unknown policy \"%.*s\"; the choices are: exact",
				(int)kvp_min(strcspn(name, ":"), 64), name);
	if (*rest)
		rest += 1 + strspn(rest + 1, BLANKS);
	if (*rest)
		return kvp_fail(-EINVAL,
				"the policy \"exact\" is lossless and takes no parameters, but got "
				"\"%.64s\"",
				rest);
	return 0;
}
