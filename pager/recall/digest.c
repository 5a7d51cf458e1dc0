/* digest.c - grow, share and cut the folios of a stream's summaries. */
#include "pager/recall/digest.h"

#include "kernels/bounds.h"
#include "kernels/sketch.h"
#include "pager/budget.h"

/* Bounds what growing a folio copies. */
#define FOLIO_PAGES 256

uint32_t kvp_summary_bytes(enum kvp_summary summary, const struct kvp_layout *layout)
{
	if (summary == KVP_SUMMARY_NONE)
		return 0;
	return summary == KVP_SUMMARY_SKETCH ? kvp_sketch_bytes(layout) : kvp_bounds_bytes(layout);
}

static uint64_t folio_bytes(const struct kvp_folio *folio, uint32_t nr_pages)
{
	return sizeof(*folio) + (uint64_t)nr_pages * folio->page_bytes;
}

static uint64_t list_bytes(uint32_t nr_folios)
{
	return nr_folios * sizeof(void *);
}

uint64_t kvp_digest_share_bytes(const struct kvp_digest *parent)
{
	return kvp_metadata_cost(list_bytes(parent->nr_folios)) +
	       kvp_metadata_cost(parent->capacity);
}

static void recount(struct kvp_digest *digest)
{
	const struct kvp_scales *scales = NULL;

	digest->len_bytes = kvp_digest_share_bytes(digest);
	for (uint32_t i = 0; i < digest->nr_folios; i++) {
		const struct kvp_folio *folio = digest->folios[i];

		digest->len_bytes += kvp_metadata_cost(folio_bytes(folio, folio->nr_pages));
		if (folio->scales != scales)
			digest->len_bytes += kvp_metadata_cost(folio->scales->len_bytes);
		scales = folio->scales;
	}
}

static int resize_heat(struct kvp_pager *pager, struct kvp_digest *digest, uint32_t capacity)
{
	int err = kvp_metadata_resize(pager, &digest->heat, digest->capacity, capacity);

	if (!err)
		digest->capacity = capacity;
	return err;
}

static int resize_list(struct kvp_pager *pager, struct kvp_digest *digest, uint32_t nr_folios)
{
	int err = kvp_metadata_resize(pager, &digest->folios, list_bytes(digest->nr_folios),
				      list_bytes(nr_folios));

	if (!err)
		digest->nr_folios = nr_folios;
	return err;
}

int kvp_digest_share(struct kvp_pager *pager, struct kvp_digest *digest,
		     const struct kvp_digest *parent)
{
	int err = resize_heat(pager, digest, parent->capacity);

	if (!err)
		err = resize_list(pager, digest, parent->nr_folios);
	if (err)
		return err;
	for (uint32_t i = 0; i < parent->nr_folios; i++) {
		digest->folios[i] = parent->folios[i];
		digest->folios[i]->refs++;
	}
	if (parent->nr_pages)
		memcpy(digest->heat, parent->heat, parent->nr_pages);
	digest->nr_pages = parent->nr_pages;
	digest->len_bytes = parent->len_bytes;
	return 0;
}

static void folio_put(struct kvp_pager *pager, struct kvp_folio *folio)
{
	if (--folio->refs)
		return;
	kvp_scales_put(pager, folio->scales);
	kvp_metadata_free(pager, folio, folio_bytes(folio, folio->nr_pages));
}

void kvp_digest_cut(struct kvp_pager *pager, struct kvp_digest *digest, uint32_t first_page,
		    uint32_t end_page)
{
	uint32_t nr_kept = 0;

	digest->nr_pages = kvp_min(digest->nr_pages, end_page);
	for (uint32_t i = 0; i < digest->nr_folios; i++) {
		struct kvp_folio *folio = digest->folios[i];

		if (folio->first_page < digest->nr_pages &&
		    folio->first_page + folio->nr_pages > first_page)
			digest->folios[nr_kept++] = folio;
		else
			folio_put(pager, folio);
	}
	resize_list(pager, digest, nr_kept);
	resize_heat(pager, digest, digest->nr_pages);
	recount(digest);
}

static struct kvp_folio **extensible(const struct kvp_digest *digest,
				     const struct kvp_folio *wanted)
{
	struct kvp_folio **last;

	if (!digest->nr_folios)
		return NULL;
	last = &digest->folios[digest->nr_folios - 1];
	if ((*last)->refs > 1 || (*last)->scales != wanted->scales ||
	    kvp_folio_end(digest, digest->nr_folios - 1) != wanted->first_page)
		return NULL;
	return wanted->first_page + wanted->nr_pages - (*last)->first_page <= FOLIO_PAGES ? last :
											    NULL;
}

static int grow_folio(struct kvp_pager *pager, struct kvp_folio **folio, uint32_t end_page)
{
	uint32_t nr_pages = end_page - (*folio)->first_page;
	int err = kvp_metadata_resize(pager, folio, folio_bytes(*folio, (*folio)->nr_pages),
				      folio_bytes(*folio, nr_pages));

	if (!err)
		(*folio)->nr_pages = nr_pages;
	return err;
}

static int add_folio(struct kvp_pager *pager, struct kvp_digest *digest,
		     const struct kvp_folio *wanted)
{
	uint64_t len_bytes = folio_bytes(wanted, wanted->nr_pages);
	struct kvp_folio *folio = kvp_metadata_alloc(pager, len_bytes);

	if (!folio)
		return -ENOMEM;
	if (resize_list(pager, digest, digest->nr_folios + 1)) {
		kvp_metadata_free(pager, folio, len_bytes);
		return -ENOMEM;
	}
	*folio = *wanted;
	folio->refs = 1;
	kvp_scales_get(folio->scales);
	digest->folios[digest->nr_folios - 1] = folio;
	return 0;
}

int kvp_digest_extend(struct kvp_pager *pager, struct kvp_digest *digest,
		      const struct kvp_folio *wanted, uint8_t **summaries)
{
	uint32_t end_page = wanted->first_page + wanted->nr_pages;
	struct kvp_demand demand = {
		.metadata_bytes = kvp_metadata_cost(folio_bytes(wanted, wanted->nr_pages)) +
				  kvp_metadata_cost(list_bytes(1)) +
				  kvp_metadata_cost(end_page - digest->nr_pages),
		.holds_scratch = true,
	};
	struct kvp_folio **last;
	int err = kvp_budget_admit(pager, &demand);

	if (!err)
		err = resize_heat(pager, digest, end_page);
	if (err)
		return err;
	memset(digest->heat + digest->nr_pages, 0, end_page - digest->nr_pages);
	last = extensible(digest, wanted);
	err = last ? grow_folio(pager, last, end_page) : add_folio(pager, digest, wanted);
	recount(digest);
	if (err)
		return err;
	last = &digest->folios[digest->nr_folios - 1];
	*summaries = (*last)->summaries +
		     (size_t)(wanted->first_page - (*last)->first_page) * wanted->page_bytes;
	return 0;
}
