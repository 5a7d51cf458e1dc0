/* sites.cpp - the lines at which kernels order memory, of which a test may leave one out. */
#include <string.h>

#include "tests/emulator/block.h"

namespace emu
{

constexpr uint32_t MAX_SITES = 256;

static kvp_emu_site seen[MAX_SITES];
static uint32_t nr_seen;
static kvp_emu_site skipped;

static bool is_site(const kvp_emu_site &site, kvp_emu_site_kind kind, place at)
{
	return site.line == at.line && site.kind == kind &&
	       (site.file == at.file || strcmp(site.file, at.file) == 0);
}

bool is_skipped(kvp_emu_site_kind kind, place at)
{
	static uint32_t last;

	if (!is_site(seen[last], kind, at)) {
		for (last = 0; last < nr_seen && !is_site(seen[last], kind, at);)
			last++;
		if (last == MAX_SITES)
			fault("the kernels have more than %u barriers and waits", MAX_SITES);
		if (last == nr_seen)
			seen[nr_seen++] = { kind, at.line, at.file };
	}
	return is_site(skipped, kind, at);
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
