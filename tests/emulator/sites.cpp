/*
 * sites.cpp - the places that order work, of which a test may leave one out.
 *
 * A kernel's site is named "FILE:LINE". A wait of the host or of a stream is named by
 * its callers, as "+OFFSET+OFFSET..." in the plug-in. With KVP_EMU_LIST_SITES set, each is
 * printed when it first runs, and those that are among the words of KVP_EMU_SKIP do nothing.
 */
#include <execinfo.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include <algorithm>
#include <set>
#include <string>

#include "tests/emulator/block.h"
#include "tests/emulator/memory.h"

namespace emu
{

constexpr uint32_t MAX_SITES = 256;
constexpr int MAX_FRAMES = 16;
constexpr int NR_CALLERS = 3;

struct known_site : kvp_emu_site {
	bool is_skipped;
};

static const char *const skip_list = getenv("KVP_EMU_SKIP");
static const bool lists_sites = getenv("KVP_EMU_LIST_SITES");
static known_site seen[MAX_SITES];
static uint32_t nr_seen;
static kvp_emu_site skipped;

static bool is_listed(const char *name)
{
	size_t len = strlen(name);

	for (const char *at = skip_list; at && (at = strstr(at, name)); at++)
		if ((at == skip_list || at[-1] == ' ') && (!at[len] || at[len] == ' '))
			return true;
	return false;
}

static void announce(const char *name)
{
	char line[256];

	if (lists_sites &&
	    write(STDOUT_FILENO, line, snprintf(line, sizeof(line), "site %.200s\n", name)) < 0)
		fault("cannot list the sites");
}

static bool is_site(const kvp_emu_site &site, kvp_emu_site_kind kind, place at)
{
	return site.line == at.line && site.kind == kind &&
	       (site.file == at.file || strcmp(site.file, at.file) == 0);
}

static void add_site(kvp_emu_site_kind kind, place at)
{
	char name[200];

	if (nr_seen == MAX_SITES)
		fault("the kernels have more than %u barriers and waits", MAX_SITES);
	snprintf(name, sizeof(name), "%s:%d", at.file + strspn(at.file, "./"), at.line);
	announce(name);
	seen[nr_seen++] = { { kind, at.line, at.file }, is_listed(name) };
}

bool is_skipped(kvp_emu_site_kind kind, place at)
{
	static uint32_t last;

	if (!is_site(seen[last], kind, at)) {
		for (last = 0; last < nr_seen && !is_site(seen[last], kind, at);)
			last++;
		if (last == nr_seen)
			add_site(kind, at);
	}
	return seen[last].is_skipped || is_site(skipped, kind, at);
}

static std::string name_of(const void *caller)
{
	void *frames[MAX_FRAMES];
	void **end = frames + backtrace(frames, MAX_FRAMES);
	void **first = std::find(frames, end, caller);
	std::string name;

	/* A return address may belong to the next line already. */
	for (void **at = first; at < end && at - first < NR_CALLERS && is_in_image(*at); at++)
		name += "+" + std::to_string((char *)*at - 1 - __ehdr_start);
	return name;
}

bool is_caller_skipped(const void *caller)
{
	static auto &names = *new std::set<std::string>;
	std::string name = skip_list || lists_sites ? name_of(caller) : "";

	if (name.empty())
		return false;
	if (names.insert(name).second)
		announce(name.c_str());
	return is_listed(name.c_str());
}

void skip_site(const kvp_emu_site *site)
{
	skipped = site ? *site : kvp_emu_site{};
}

uint32_t list_sites(kvp_emu_site *out, uint32_t max)
{
	for (uint32_t i = 0; i < nr_seen && i < max; i++)
		out[i] = seen[i];
	return nr_seen;
}

} // namespace emu
