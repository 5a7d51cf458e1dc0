/* census.h - what a process holds, from /proc. */
#ifndef KVP_TOOLS_CROWD_CENSUS_H
#define KVP_TOOLS_CROWD_CENSUS_H

#include <stdbool.h>
#include <stdint.h>
#include <sys/types.h>

struct kvp_census {
	uint64_t descriptors;
	uint64_t threads;
	uint64_t mappings;
	uint64_t shared_mappings; /* of memory files, as connections have */
	uint64_t resident_bytes;
	uint64_t peak_resident_bytes;
	bool sanitized; /* its memory and mappings are mostly a sanitizer's */
};

/* False if the process is gone, or another user's. */
bool kvp_census_take(pid_t pid, struct kvp_census *census);

/* -EIO, with a message that @who has leaked @what, if @after is above @limit. */
int kvp_census_check(const char *who, const char *what, uint64_t after, uint64_t limit);

#endif
