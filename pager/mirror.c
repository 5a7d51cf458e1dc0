/* mirror.c - know where a device's copy of a table is out of date. */
#include "pager/mirror.h"

#include "base/util.h"

/* Joins the two neighbours that have the least between them. */
static void join_closest(struct kvp_span *spans, uint32_t nr_spans)
{
	uint32_t best = 1;

	for (uint32_t i = 2; i < nr_spans; i++)
		if (spans[i].first - spans[i - 1].end < spans[best].first - spans[best - 1].end)
			best = i;
	spans[best - 1].end = spans[best].end;
	for (uint32_t i = best + 1; i < nr_spans; i++)
		spans[i - 1] = spans[i];
}

void kvp_spans_add(struct kvp_spans *spans, uint32_t first, uint32_t end)
{
	const struct kvp_span *old = spans->spans, *old_end = old + spans->nr_spans;
	struct kvp_span merged[KVP_MAX_SPANS + 1];
	uint32_t nr_merged = 0;

	if (first >= end)
		return;
	for (; old < old_end && old->end < first; old++)
		merged[nr_merged++] = *old;
	for (; old < old_end && old->first <= end; old++) {
		first = kvp_min(first, old->first);
		end = kvp_max(end, old->end);
	}
	merged[nr_merged++] = (struct kvp_span){ first, end };
	for (; old < old_end; old++)
		merged[nr_merged++] = *old;
	if (nr_merged > KVP_MAX_SPANS)
		join_closest(merged, nr_merged--);
	spans->nr_spans = nr_merged;
	memcpy(spans->spans, merged, nr_merged * sizeof(*merged));
}

struct kvp_refresh kvp_mirror_refresh(struct kvp_mirror *mirror, uint32_t nr_entries,
				      uint32_t first, uint32_t end)
{
	struct kvp_refresh refresh = { .copy = &mirror->copy, .nr_entries = nr_entries };
	struct kvp_spans all = mirror->entries;

	for (uint32_t i = 0; i < mirror->slots.nr_spans; i++)
		kvp_spans_add(&all, mirror->slots.spans[i].first, mirror->slots.spans[i].end);
	mirror->entries.nr_spans = mirror->slots.nr_spans = 0;
	mirror->most_entries = kvp_max(mirror->most_entries, nr_entries);

	/* What lies beyond the table is marked again when it joins it. */
	for (const struct kvp_span *span = all.spans; span < all.spans + all.nr_spans; span++) {
		struct kvp_span inside = { kvp_max(span->first, first), kvp_min(span->end, end) };

		if (inside.first < inside.end)
			refresh.stale[refresh.nr_stale++] = inside;
		kvp_spans_add(&mirror->entries, span->first, kvp_min(span->end, first));
		kvp_spans_add(&mirror->entries, kvp_max(span->first, end),
			      kvp_min(span->end, nr_entries));
	}
	return refresh;
}

void kvp_mirror_forget(struct kvp_mirror *mirror, struct kvp_backend *backend)
{
	if (mirror->copy)
		backend->ops->forget(backend, mirror->copy);
	*mirror = (struct kvp_mirror){ .entries = { 1, { { 0, UINT32_MAX } } } };
}
