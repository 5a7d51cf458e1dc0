/* purge.c - the purge command: empty a store, or one namespace in it. */
#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <strings.h>

#include "base/error.h"
#include "blockstore/inspect/amend.h"
#include "cli/text.h"
#include "tools/store/common.h"

#define ID_DIGITS (2 * sizeof(struct kvp_space_id))

struct outcome {
	struct kvp_space_usage purged; /* the id only with --namespace */
	bool counted;
	uint64_t freed_bytes;
};

static bool is_id_prefix(const char *text)
{
	return strlen(text) <= ID_DIGITS && !text[strspn(text, "0123456789abcdefABCDEF")];
}

static void parse_id(const char *text, struct kvp_space_id *id)
{
	for (size_t i = 0; i < sizeof(*id); i++)
		((uint8_t *)id)[i] =
			strtoul((char[]){ text[2 * i], text[2 * i + 1], '\0' }, NULL, 16);
}

/* A whole id needs no blocks: they may all have been evicted, and then the job is done. */
static int find_space(const struct kvp_survey *survey, const char *prefix,
		      struct kvp_space_usage *out)
{
	size_t nr_matches = 0;

	for (size_t i = 0; i < survey->nr_spaces; i++) {
		if (strncasecmp(kvp_space_text(&survey->spaces[i].id).text, prefix,
				strlen(prefix)) == 0) {
			*out = survey->spaces[i];
			nr_matches++;
		}
	}
	if (strlen(prefix) == ID_DIGITS)
		parse_id(prefix, &out->id);
	else if (!nr_matches)
		return kvp_fail(-EINVAL, "no namespace begins with %s; 'kvpager stat' lists them",
				prefix);
	else if (nr_matches > 1)
		return kvp_fail(-EINVAL,
				"%zu namespaces begin with %s, so give more digits; 'kvpager stat' "
				"lists them",
				nr_matches, prefix);
	return 0;
}

static int purge_space(struct kvp_image *image, const char *prefix, struct outcome *outcome)
{
	struct kvp_survey survey = { .image = image };
	int err = kvp_survey_run(&survey);

	if (!err)
		err = find_space(&survey, prefix, &outcome->purged);
	kvp_survey_free(&survey);
	outcome->counted = true;
	if (err || image->condition == KVP_IMAGE_EMPTY)
		return err;
	return kvp_amend_purge_space(image, &outcome->purged.id);
}

/* The count is a courtesy. Nothing that stands in its way stops the purge. */
static int purge_all(struct kvp_image *image, struct outcome *outcome)
{
	struct kvp_survey survey = { .image = image };
	uint64_t allocated_bytes = image->allocated_bytes;
	int err;

	outcome->counted = !kvp_survey_run(&survey);
	outcome->purged.nr_blocks = survey.nr_blocks;
	outcome->purged.value_bytes = survey.value_bytes;
	kvp_survey_free(&survey);
	err = kvp_amend_purge(image);
	outcome->freed_bytes = kvp_excess(allocated_bytes, image->allocated_bytes);
	return err;
}

static void print_text(const struct kvp_image *image, const struct outcome *outcome, bool one_space)
{
	const struct kvp_space_usage *purged = &outcome->purged;

	kvp_print_store_name(image);
	if (outcome->counted)
		printf("purged %" PRIu64 " block%s, %s", purged->nr_blocks,
		       kvp_plural(purged->nr_blocks), kvp_size_format(purged->value_bytes).text);
	else
		fputs("purged everything", stdout);
	if (one_space)
		printf(", of namespace %s\n", kvp_space_text(&purged->id).text);
	else
		printf("; %s of the disk came back\n", kvp_size_format(outcome->freed_bytes).text);
}

static json_t *count_json(const struct outcome *outcome, uint64_t count)
{
	return outcome->counted ? json_integer((json_int_t)count) : json_null();
}

static json_t *report_json(const struct kvp_image *image, const struct outcome *outcome,
			   bool one_space)
{
	return json_pack("{s:o, s:s?, s:o, s:o, s:I}", "path", kvp_text_json(image->path),
			 "namespace", one_space ? kvp_space_text(&outcome->purged.id).text : NULL,
			 "blocks", count_json(outcome, outcome->purged.nr_blocks), "bytes",
			 count_json(outcome, outcome->purged.value_bytes), "freed_bytes",
			 (json_int_t)outcome->freed_bytes);
}

static int purge_store(struct kvp_store_args *args, const char *path, void *context)
{
	const char *prefix = *(const char **)context;
	struct outcome outcome = { 0 };
	struct kvp_image image;
	int status = KVP_EXIT_OK, err;

	err = kvp_image_open(path, KVP_IMAGE_WRITE, &image);
	if (err)
		return kvp_store_complain("purge", err);
	err = prefix ? purge_space(&image, prefix, &outcome) : purge_all(&image, &outcome);
	if (err)
		status = kvp_store_complain("purge", err);
	else if (args->json)
		status = kvp_store_report("purge", args, report_json(&image, &outcome, prefix));
	else
		print_text(&image, &outcome, prefix);
	kvp_image_close(&image);
	return status;
}

int kvp_purge_main(int argc, char **argv)
{
	struct kvp_store_args args = { 0 };
	const char *prefix = NULL;
	const struct kvp_option options[] = {
		kvp_store_path_option(&args),
		{ "namespace", "ID",
		  "only this namespace, as 'kvpager stat' lists it; a unique prefix is enough",
		  .string = &prefix },
		kvp_store_tenant_option(&args),
		kvp_store_json_option(&args),
	};
	const struct kvp_command command = {
		"purge",
		"Drop every block of a store that is not in use, and give its disk space back.",
		options, ARRAY_SIZE(options), NULL
	};
	int status;

	if (!kvp_store_args_parse(&command, &args, argc, argv, &status))
		return status;
	if (prefix && !is_id_prefix(prefix))
		return kvp_usage_error(
			"purge", "--namespace '%.200s': expected up to %zu hexadecimal digits",
			prefix, ID_DIGITS);
	/* It could stand for another namespace in each. */
	if (prefix && strlen(prefix) < ID_DIGITS && !args.tenant &&
	    kvp_store_has_several(args.path))
		return kvp_usage_error("purge", "the folder has several stores; give --tenant, or "
						"the namespace's whole id");
	return kvp_store_for_each("purge", &args, purge_store, &prefix);
}
