/*
 * forecast.c - turn the life table into each class's worth at each age.
 *
 * A rate is of reuse per unit of logarithmic age. Where nothing is known it is the same
 * for all classes and ages, which makes worth fall with age alone: the order of LRU.
 * Rates are estimated for all blocks, then for each family of classes, then for each
 * class; each departs from the one before only as far as its own evidence goes, and
 * only if the members of that group differ by more than chance.
 */
#include "blockstore/reuse/forecast.h"

#include <math.h>

#include "blockstore/reuse/survival.h"

#define FIRST_RATE 0.05f
/* How many reuses each guess counts as: the pool's rate, a ratio to a wider group's, a band's. */
#define POOL_PRIOR 1.0f
#define RATIO_PRIOR 1.0f
#define BAND_PRIOR 32.0f
/* However many reuses a band has seen, they count for no more than this in other bands. */
#define MAX_SAY 256.0f
#define LIKELY_RATIO 16.0f
#define MAX_CHANCE 0.98f
/* The standard deviations of spread from which members differ, and the excess that settles it. */
#define SPREAD 3.0f
#define CONVINCING_EXCESS 0.5f

/* Doubt, in octaves: DOUBT over the root of the reuses seen, less what is not worth minding. */
#define DOUBT 4.5f
#define PETTY_DOUBT 0.3f
/* Times the square of the distrust, so that a false alarm costs little. */
#define DOUBT_OF_DISTRUST 16.0f
/* Enough to fall back to LRU. */
#define DOUBT_OF_DRIFT 8.0f
/* Over the first few hundred requests, luck outweighs what a modest difference can gain. */
#define DOUBT_OF_START 4.0f
#define START_HALF_LIFE 256

#define LEAST_WORTH_LOG2 (-36)
#define TINY 0x1p-60f

/* Classes that are likely to behave alike. */
enum family {
	FIRST_TURNS,
	RETURNS,
	FIRST_SINGLES,
	RETURNING_SINGLES,
	NR_FAMILIES
};

struct fit {
	const struct kvp_survival *table;
	float start_doubt;
	float widths[KVP_NR_BANDS]; /* in requests */
	float spans[KVP_NR_BANDS]; /* in logarithmic age */
};

/* In runs. */
struct evidence {
	float reused[KVP_NR_BANDS];
	float exposure[KVP_NR_BANDS]; /* those at risk, times the span */
};

struct estimate {
	float rates[KVP_NR_BANDS];
	float support[KVP_NR_BANDS]; /* the reuses that each rests on */
};

/* Of a group's members about its rates. By chance alone, the squares are about their number. */
struct spread {
	float squares;
	float nr_members; /* those with little evidence count in part */
};

/* What one block that enters a stretch of bands can expect in it. */
struct stay {
	float hits, requests, survivors;
	float support; /* the mean over its hits, times those */
};

static bool is_likely(unsigned class)
{
	return class == KVP_CLASS_LIKELY || class == KVP_CLASS_LIKELY_AGAIN;
}

static bool is_hopeless(unsigned class)
{
	return class == KVP_CLASS_TAIL || class == KVP_CLASS_NEVER;
}

static enum family family_of(unsigned class)
{
	if (kvp_class_is_single(class))
		return kvp_class_is_first(class) ? FIRST_SINGLES : RETURNING_SINGLES;
	return kvp_class_is_first(class) ? FIRST_TURNS : RETURNS;
}

/* What a class is expected to be worth beside its family, before it has been seen. */
static float first_ratio(unsigned class)
{
	return is_hopeless(class) ? 0 : is_likely(class) ? LIKELY_RATIO : 1;
}

static void measure_bands(struct fit *fit)
{
	float age = 0;

	for (unsigned band = 0; band < KVP_NR_BANDS; band++) {
		uint32_t stretch = 1u << kvp_band_level(band);
		/* Half of the blocks join a level's first band halfway through its stretch. */
		bool joined = stretch > 1 && band % KVP_OCTAVE_BANDS == 0;

		fit->widths[band] = (float)stretch * (joined ? 0.75f : 1);
		age += fit->widths[band];
		fit->spans[band] = fit->widths[band] / age;
	}
}

/* Adds to @sum. Nothing is reused in the request that stamped it, so band 0 says nothing. */
static void gather(const struct fit *fit, unsigned class, struct evidence *sum)
{
	if (!fit->table || !kvp_survival_has_seen(fit->table, class))
		return;
	for (unsigned band = 1; band < KVP_NR_BANDS; band++) {
		struct kvp_tally tally = kvp_survival_tally(fit->table, class, band);

		sum->reused[band] += tally.reused;
		sum->exposure[band] += tally.at_risk * fit->spans[band];
	}
}

/* Each band starts from the rate of the one before. */
static void estimate_pool(const struct evidence *all, struct estimate *out)
{
	float rate = FIRST_RATE;

	for (unsigned band = 0; band < KVP_NR_BANDS; band++) {
		rate = (all->reused[band] + POOL_PRIOR) / (all->exposure[band] + POOL_PRIOR / rate);
		out->rates[band] = rate;
		out->support[band] = 0;
	}
}

/* Gives each value the sum of all, with weights that halve with each octave between them. */
static void blur(float *values)
{
	float step = exp2f(-1.0f / KVP_OCTAVE_BANDS), above[KVP_NR_BANDS], sum = 0;

	for (unsigned band = KVP_NR_BANDS; band--;) {
		above[band] = sum;
		sum = (sum + values[band]) * step;
	}
	sum = 0;
	for (unsigned band = 0; band < KVP_NR_BANDS; band++) {
		sum = sum * step + values[band];
		values[band] = sum + above[band];
	}
}

static void add_member(struct spread *spread, const struct estimate *group,
		       const struct evidence *member)
{
	float seen = 0, due = 0;

	for (unsigned band = 0; band < KVP_NR_BANDS; band++) {
		seen += member->reused[band];
		due += member->exposure[band] * group->rates[band];
	}
	spread->squares += (seen - due) * (seen - due) / (due + 1);
	spread->nr_members += due / (due + 1);
}

/*
 * How far to believe that the members differ, from 0 to 1. Of many that are alike, some
 * always look better than others; one chi-squared test of them all is rarely fooled.
 */
static float belief_in(struct spread spread)
{
	float root = sqrtf(fmaxf(spread.nr_members - 1, 0.5f)) + SPREAD / sqrtf(2);
	float excess = spread.squares / (root * root) - 1;

	return fminf(fmaxf(excess / CONVINCING_EXCESS, 0), 1);
}

/* A band's evidence is shrunk toward the @wider rate, times the ratio to that at nearby ages. */
static void refine(const struct estimate *wider, const struct evidence *evidence, float prior,
		   float belief, struct estimate *out)
{
	float prior_seen = RATIO_PRIOR * fminf(prior, 1), prior_due = RATIO_PRIOR / fmaxf(prior, 1);
	float seen[KVP_NR_BANDS], due[KVP_NR_BANDS];

	for (unsigned band = 0; band < KVP_NR_BANDS; band++) {
		float expected = evidence->exposure[band] * wider->rates[band];
		float say = MAX_SAY / (MAX_SAY + evidence->reused[band] + expected);

		seen[band] = evidence->reused[band] * say;
		due[band] = expected * say;
	}
	blur(seen);
	blur(due);
	for (unsigned band = 0; band < KVP_NR_BANDS; band++) {
		float guess =
			wider->rates[band] * (seen[band] + prior_seen) / (due[band] + prior_due);
		float own = guess * (evidence->reused[band] + BAND_PRIOR) /
			    (evidence->exposure[band] * guess + BAND_PRIOR);

		out->rates[band] = own * belief + wider->rates[band] * (1 - belief);
		out->support[band] = wider->support[band] + seen[band] + evidence->reused[band];
	}
}

static uint8_t quantize(float octaves)
{
	float steps = (octaves - LEAST_WORTH_LOG2) * KVP_WORTH_OCTAVE;

	return steps > UINT8_MAX ? UINT8_MAX : steps > 0 ? (uint8_t)steps : 0;
}

/* A block that is hinted as likely gets the benefit of the doubt, its own and its rival's. */
static struct kvp_worth appraise(const struct fit *fit, unsigned class, const struct stay *stay)
{
	float distrust = fit->table ? fit->table->distrust : 0;
	float drift = fit->table ? fit->table->drift : 0;
	float worth = log2f(stay->hits / stay->requests + TINY);
	float doubt = DOUBT / sqrtf(stay->support / (stay->hits + TINY) + 1) - PETTY_DOUBT +
		      fit->start_doubt;

	if (doubt > 0 && is_likely(class))
		worth += 2 * doubt;
	doubt += distrust * distrust * DOUBT_OF_DISTRUST + drift * DOUBT_OF_DRIFT;
	if (doubt < 0)
		doubt = 0;
	return (struct kvp_worth){ quantize(worth - doubt), quantize(worth + doubt) };
}

static struct stay stay_in(const struct fit *fit, const struct estimate *estimate, unsigned band)
{
	float chance = estimate->rates[band] * fit->spans[band];

	if (chance > MAX_CHANCE)
		chance = MAX_CHANCE;
	return (struct stay){
		.hits = chance,
		.requests = fit->widths[band] * (1 - chance / 2),
		.survivors = 1 - chance,
		.support = chance * estimate->support[band],
	};
}

static void prolong(struct stay *stay, const struct stay *later)
{
	stay->hits += stay->survivors * later->hits;
	stay->requests += stay->survivors * later->requests;
	stay->support += stay->survivors * later->support;
	stay->survivors *= later->survivors;
}

/*
 * A block is worth its hits per request of waiting, if it is kept to the best horizon.
 * Going from old to young, a band takes in the stays after it for as long as they
 * raise that ratio, so that each is taken in only once.
 */
static void publish(struct kvp_forecast *forecast, const struct fit *fit, unsigned class,
		    const struct estimate *estimate)
{
	struct stay stays[KVP_NR_BANDS], *top = stays;
	struct kvp_worth next = { 0 };

	for (unsigned band = KVP_NR_BANDS; band--;) {
		struct stay stay = stay_in(fit, estimate, band);
		struct kvp_worth own;

		while (top > stays && top[-1].hits * stay.requests > stay.hits * top[-1].requests)
			prolong(&stay, --top);
		*top++ = stay;
		own = appraise(fit, class, &stay);
		/* In a band one request wide, a block has already had its chance. */
		kvp_forecast_set_worth(forecast, class, band, kvp_band_level(band) ? own : next);
		next = own;
	}
}

static void publish_classes(struct kvp_forecast *forecast, const struct fit *fit,
			    const struct estimate *families)
{
	struct spread spreads[NR_FAMILIES] = { 0 };

	for (unsigned class = 0; class < KVP_CLASS_RECOVERED; ++class) {
		struct evidence own = { 0 };

		if (!is_hopeless(class))
			gather(fit, class, &own);
		add_member(&spreads[family_of(class)], &families[family_of(class)], &own);
	}
	for (unsigned class = 0; class < KVP_CLASS_RECOVERED; ++class) {
		bool known_to_differ = is_hopeless(class) || is_likely(class);
		struct evidence own = { 0 };
		struct estimate estimate;

		gather(fit, class, &own);
		refine(&families[family_of(class)], &own, first_ratio(class),
		       known_to_differ ? 1 : belief_in(spreads[family_of(class)]), &estimate);
		publish(forecast, fit, class, &estimate);
	}
}

void kvp_forecast_fit(struct kvp_forecast *forecast, const struct kvp_survival *table)
{
	struct evidence of_families[NR_FAMILIES] = { 0 }, all = { 0 };
	struct estimate pool, families[NR_FAMILIES], estimate;
	struct fit fit = { .table = table };
	struct spread spread = { 0 };

	if (table)
		fit.start_doubt =
			DOUBT_OF_START * exp2f(-(float)table->nr_requests / START_HALF_LIFE);
	measure_bands(&fit);
	for (unsigned class = 0; class < KVP_CLASS_RECOVERED; ++class)
		if (!is_hopeless(class))
			gather(&fit, class, &of_families[family_of(class)]);
	for (int family = 0; family < NR_FAMILIES; family++) {
		for (unsigned band = 0; band < KVP_NR_BANDS; band++) {
			all.reused[band] += of_families[family].reused[band];
			all.exposure[band] += of_families[family].exposure[band];
		}
	}
	estimate_pool(&all, &pool);
	for (int family = 0; family < NR_FAMILIES; family++)
		add_member(&spread, &pool, &of_families[family]);
	for (int family = 0; family < NR_FAMILIES; family++)
		refine(&pool, &of_families[family], 1, belief_in(spread), &families[family]);
	publish_classes(forecast, &fit, families);
	refine(&pool, &all, 1, 1, &estimate);
	publish(forecast, &fit, KVP_CLASS_RECOVERED, &estimate);
}
