/* census.c - what a process holds, from /proc. */
#include "tools/crowd/census.h"

#include <dirent.h>
#include <errno.h>
#include <inttypes.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "base/util.h"

static bool count_descriptors(pid_t pid, struct kvp_census *census)
{
	char path[32];
	DIR *dir;

	snprintf(path, sizeof(path), "/proc/%d/fd", pid);
	dir = opendir(path);
	if (!dir)
		return false;
	for (const struct dirent *entry; (entry = readdir(dir));)
		census->descriptors += entry->d_name[0] != '.';
	closedir(dir);
	return true;
}

static void note_mapping(struct kvp_census *census, const char *line)
{
	census->mappings++;
	census->shared_mappings += strstr(line, " /memfd:") != NULL;
	census->sanitized |= strstr(line, "/libasan.so") || strstr(line, "/libtsan.so");
}

static void take_field(const char *line, const char *name, uint64_t unit, uint64_t *value)
{
	if (!strncmp(line, name, strlen(name)))
		*value = strtoull(line + strlen(name), NULL, 10) * unit;
}

static void note_status(struct kvp_census *census, const char *line)
{
	take_field(line, "Threads:", 1, &census->threads);
	take_field(line, "VmRSS:", KIB, &census->resident_bytes);
	take_field(line, "VmHWM:", KIB, &census->peak_resident_bytes);
}

static bool read_lines(pid_t pid, const char *name, struct kvp_census *census,
		       void (*note)(struct kvp_census *census, const char *line))
{
	char line[PATH_MAX + 128];
	FILE *file;

	snprintf(line, sizeof(line), "/proc/%d/%s", pid, name);
	file = fopen(line, "re");
	if (!file)
		return false;
	while (fgets(line, sizeof(line), file))
		note(census, line);
	fclose(file);
	return true;
}

bool kvp_census_take(pid_t pid, struct kvp_census *census)
{
	*census = (struct kvp_census){ 0 };
	return count_descriptors(pid, census) && read_lines(pid, "maps", census, note_mapping) &&
	       read_lines(pid, "status", census, note_status) && census->mappings;
}

int kvp_census_check(const char *who, const char *what, uint64_t after, uint64_t limit)
{
	if (after <= limit)
		return 0;
	return kvp_fail(-EIO, "a leak: %s has %" PRIu64 " %s, and should have at most %" PRIu64,
			who, after, what, limit);
}
