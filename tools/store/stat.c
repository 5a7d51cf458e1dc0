/* stat.c - the stat command: what a store holds, from its directories alone. */
#include <inttypes.h>

#include "cli/text.h"
#include "tools/store/live.h"

/* What looks like damage in a store that is changing is only change. */
static uint64_t nr_problems(const struct kvp_survey *survey)
{
	return survey->image->in_use ? 0 : survey->nr_damaged;
}

static void print_layout(const struct kvp_survey *survey)
{
	const struct kvp_image *image = survey->image;

	printf("version     %d\n", KVP_DISK_VERSION);
	printf("size limit  %s\n", kvp_size_format(image->root.size_bytes).text);
	printf("file size   %s\n", kvp_size_format(image->file_bytes).text);
	printf("regions     %" PRIu32 " of %s, %" PRIu32 " with blocks\n", image->nr_regions,
	       kvp_size_format(image->root.region_bytes).text, survey->nr_used_regions);
}

static void print_text(const struct kvp_survey *survey)
{
	const struct kvp_image *image = survey->image;

	kvp_print_store_name(image);
	puts(image->in_use ? "in use; these figures are a snapshot of what has been committed" :
			     "not in use");
	if (image->condition == KVP_IMAGE_ROOTED)
		print_layout(survey);
	else
		puts("version     none: the file is empty, and the next pager will format it");
	printf("blocks      %" PRIu64 "\n", survey->nr_blocks);
	printf("bytes       %s\n", kvp_size_format(survey->value_bytes).text);
	if (nr_problems(survey))
		printf("damage      %" PRIu64 " problem%s; 'kvpager fsck' names them\n",
		       nr_problems(survey), kvp_plural(nr_problems(survey)));
	if (survey->nr_spaces)
		printf("\n%-48s %12s %12s\n", "namespace", "blocks", "bytes");
	for (size_t i = 0; i < survey->nr_spaces; i++)
		printf("%-48s %12" PRIu64 " %12s\n", kvp_space_text(&survey->spaces[i].id).text,
		       survey->spaces[i].nr_blocks,
		       kvp_size_format(survey->spaces[i].value_bytes).text);
}

static json_t *spaces_json(const struct kvp_survey *survey)
{
	json_t *list = json_array();

	for (size_t i = 0; list && i < survey->nr_spaces; i++) {
		const struct kvp_space_usage *space = &survey->spaces[i];

		if (json_array_append_new(list, json_pack("{s:s, s:I, s:I}", "id",
							  kvp_space_text(&space->id).text, "blocks",
							  (json_int_t)space->nr_blocks, "bytes",
							  (json_int_t)space->value_bytes))) {
			json_decref(list);
			return NULL;
		}
	}
	return list;
}

static json_t *report_json(const struct kvp_survey *survey)
{
	const struct kvp_image *image = survey->image;
	bool rooted = image->condition == KVP_IMAGE_ROOTED;

	return json_pack(
		"{s:o, s:b, s:o, s:I, s:I, s:I, s:I, s:I, s:I, s:I, s:I, s:o}", "path",
		kvp_text_json(image->path), "in_use", image->in_use, "version",
		rooted ? json_integer(KVP_DISK_VERSION) : json_null(), "size_bytes",
		(json_int_t)image->root.size_bytes, "file_bytes", (json_int_t)image->file_bytes,
		"region_bytes", (json_int_t)image->root.region_bytes, "regions",
		(json_int_t)image->nr_regions, "used_regions", (json_int_t)survey->nr_used_regions,
		"blocks", (json_int_t)survey->nr_blocks, "bytes", (json_int_t)survey->value_bytes,
		"problems", (json_int_t)nr_problems(survey), "namespaces", spaces_json(survey));
}

static int stat_store(struct kvp_store_args *args, const char *path, void *context)
{
	struct kvp_image image;
	struct kvp_survey survey = { .image = &image };
	int status = KVP_EXIT_OK, err = kvp_image_open(path, KVP_IMAGE_PEEK, &image);

	(void)context;
	if (err)
		return kvp_store_complain("stat", err);
	err = kvp_survey_run(&survey);
	if (err)
		status = kvp_store_complain("stat", err);
	else if (args->json)
		status = kvp_store_report("stat", args, report_json(&survey));
	else
		print_text(&survey);
	kvp_survey_free(&survey);
	kvp_image_close(&image);
	return status;
}

int kvp_stat_main(int argc, char **argv)
{
	struct kvp_store_args args = { 0 };
	struct kvp_live_args live = { 0 };
	bool watches = false;
	double seconds = 0;
	uint32_t count = 0;
	const struct kvp_option options[] = {
		kvp_store_path_option(&args),
		kvp_store_tenant_option(&args),
		kvp_store_json_option(&args),
		{ .help = "A running daemon" },
		{ "daemon", "SOCKET", "its socket (default: where one listens by default)",
		  .string = &live.socket },
		{ "password-file", "FILE", "has a tenant's password",
		  .string = &live.password_file },
		{ "watch", NULL, "print a line each interval", .flag = &watches },
		{ "interval", "TIME", "between lines (default 1 s)", .seconds = &seconds,
		  .min = 0.01 },
		{ "count", "N", "stop after so many intervals", .count = &count, .min = 1 },
	};
	const struct kvp_command command = {
		"stat", "Show what a store holds, even in use, or what a daemon is doing.", options,
		ARRAY_SIZE(options), NULL
	};
	int status;

	if (!kvp_options_parse(&command, argc, argv, &status))
		return status;
	live.tenant = args.tenant;
	live.json = args.json;
	watches |= count || seconds != 0;
	if (args.path && (watches || live.socket || live.password_file))
		return kvp_usage_error("stat", "name a store or a daemon, not both");
	if (watches)
		return kvp_live_watch(&live, seconds != 0 ? seconds : 1, count);
	if (args.path)
		return kvp_store_for_each("stat", &args, stat_store, NULL);
	status = kvp_live_show("stat", &live, 0);
	if (status == KVP_EXIT_FAILURE && !live.socket)
		kvp_complain("stat", "name a store's folder or file, or --daemon SOCKET");
	return status;
}
