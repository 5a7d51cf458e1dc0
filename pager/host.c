/* host.c - what this process may use, containers' limits included. */
#include "pager/host.h"

#include <limits.h>
#include <sched.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/util.h"

#define CGROUP_ROOT "/sys/fs/cgroup"

/* Finds the line of @path that starts with @prefix. */
static bool read_line(const char *path, const char *prefix, char *line, int line_bytes)
{
	FILE *file = fopen(path, "re");
	bool found = false;

	if (!file)
		return false;
	while (!found && fgets(line, line_bytes, file))
		found = !strncmp(line, prefix, strlen(prefix));
	fclose(file);
	if (found)
		line[strcspn(line, "\n")] = '\0';
	return found;
}

/* A limit file holds "max", an amount, or a quota and its period. */
static uint64_t read_limit(const char *path)
{
	uint64_t amount, period;
	char line[64], *end;

	if (!read_line(path, "", line, sizeof(line)))
		return UINT64_MAX;
	amount = strtoull(line, &end, 10);
	period = strtoull(end, NULL, 10);
	if (!amount)
		return UINT64_MAX;
	return period ? kvp_div_up(amount, period) : amount;
}

/* The tightest limit of this process's version 2 cgroup and its ancestors. */
static uint64_t cgroup_limit(const char *file)
{
	char line[PATH_MAX], path[PATH_MAX + 64];
	uint64_t limit = UINT64_MAX;
	char *group = line + strlen("0::"), *slash;

	if (!read_line("/proc/self/cgroup", "0::", line, sizeof(line)))
		return limit;
	for (;; *slash = '\0') {
		snprintf(path, sizeof(path), CGROUP_ROOT "%s/%s", group, file);
		limit = kvp_min(limit, read_limit(path));
		slash = strrchr(group, '/');
		if (!slash)
			return limit;
	}
}

uint64_t kvp_host_cpus(void)
{
	cpu_set_t allowed;
	long nr_cpus = sched_getaffinity(0, sizeof(allowed), &allowed) ?
			       sysconf(_SC_NPROCESSORS_ONLN) :
			       CPU_COUNT(&allowed);

	return kvp_min(nr_cpus > 0 ? nr_cpus : 1, cgroup_limit("cpu.max"));
}

uint64_t kvp_host_memory_bytes(void)
{
	uint64_t physical = (uint64_t)sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
	uint64_t version_1 = read_limit(CGROUP_ROOT "/memory/memory.limit_in_bytes");

	return kvp_min(physical, kvp_min(version_1, cgroup_limit("memory.max")));
}
