/* fsck.c - the fsck command: name a store's damage, and repair it if asked. */
#include <errno.h>
#include <inttypes.h>

#include "base/error.h"
#include "blockstore/inspect/amend.h"
#include "cli/text.h"
#include "tools/store/common.h"

#define MAX_LISTED 100
#define PROGRESS_NS UINT64_C(5000000000)

struct check {
	struct kvp_survey survey;
	struct kvp_damage listed[MAX_LISTED];
	uint64_t nr_found;
	uint64_t told_ns;
	bool repaired;
};

static const char *const kind_names[] = {
	[KVP_DAMAGE_ROOT] = "superblock",	[KVP_DAMAGE_STATE] = "state",
	[KVP_DAMAGE_REGION] = "region",		[KVP_DAMAGE_TRUNCATED] = "truncated",
	[KVP_DAMAGE_DIRECTORY] = "directory",	[KVP_DAMAGE_PAYLOAD] = "payload",
	[KVP_DAMAGE_INCOMPLETE] = "incomplete",
};

static bool names_a_block(const struct kvp_damage *damage)
{
	return damage->kind == KVP_DAMAGE_PAYLOAD || damage->kind == KVP_DAMAGE_INCOMPLETE;
}

static void note_damage(void *context, const struct kvp_damage *damage)
{
	struct check *check = context;

	if (check->nr_found < MAX_LISTED)
		check->listed[check->nr_found] = *damage;
	check->nr_found++;
}

static void tell_progress(void *context, uint32_t nr_regions_checked)
{
	struct check *check = context;

	if (kvp_now_ns() - check->told_ns < PROGRESS_NS)
		return;
	check->told_ns = kvp_now_ns();
	fprintf(stderr, "checked %" PRIu32 " of %" PRIu32 " regions, %s\n", nr_regions_checked,
		check->survey.image->nr_regions, kvp_size_format(check->survey.checked_bytes).text);
}

static void print_damage(const struct kvp_damage *damage)
{
	printf("%s at byte %" PRIu64 ": ", kind_names[damage->kind], damage->offset_bytes);
	switch (damage->kind) {
	case KVP_DAMAGE_ROOT:
		printf("copy %d is damaged\n", damage->offset_bytes != 0);
		break;
	case KVP_DAMAGE_STATE:
		printf("one of the two copies in region %" PRIu32 " is damaged\n", damage->region);
		break;
	case KVP_DAMAGE_REGION:
		printf("region %" PRIu32 " has no usable state, so whatever it held is lost\n",
		       damage->region);
		break;
	case KVP_DAMAGE_TRUNCATED:
		printf("the file ends inside region %" PRIu32 ", which had %" PRIu32 " record%s\n",
		       damage->region, damage->nr_records, kvp_plural(damage->nr_records));
		break;
	case KVP_DAMAGE_DIRECTORY:
		printf("%" PRIu32 " record%s of region %" PRIu32 " cannot be read\n",
		       damage->nr_records, kvp_plural(damage->nr_records), damage->region);
		break;
	case KVP_DAMAGE_PAYLOAD:
	case KVP_DAMAGE_INCOMPLETE:
		printf("block %s (%s) of namespace %s %s\n", kvp_key_text(&damage->key).text,
		       kvp_size_format(damage->value_bytes).text,
		       kvp_space_text(&damage->space).text,
		       damage->kind == KVP_DAMAGE_PAYLOAD ? "is damaged" : "lacks a piece");
		break;
	}
}

static void print_text(const struct check *check)
{
	const struct kvp_survey *survey = &check->survey;
	bool rootless = survey->image->condition == KVP_IMAGE_ROOTLESS;

	for (uint64_t i = 0; i < kvp_min(check->nr_found, MAX_LISTED); i++)
		print_damage(&check->listed[i]);
	if (check->nr_found > MAX_LISTED)
		printf("and %" PRIu64 " more\n", check->nr_found - MAX_LISTED);
	if (survey->interrupted)
		puts("a crash cut its last commit short, which is no damage");
	kvp_print_store_name(survey->image);
	if (check->nr_found)
		printf("%s, %" PRIu64 " problem%s", check->repaired ? "repaired" : "damaged",
		       check->nr_found, kvp_plural(check->nr_found));
	else
		fputs("clean", stdout);
	printf("; %" PRIu64 " intact block%s, %s\n", survey->nr_blocks,
	       kvp_plural(survey->nr_blocks), kvp_size_format(survey->value_bytes).text);
	if (check->nr_found && !check->repaired && !rootless)
		puts("'kvpager fsck --repair' drops what is damaged and keeps the rest");
}

static json_t *damage_json(const struct kvp_damage *damage)
{
	bool block = names_a_block(damage);

	return json_pack("{s:s, s:I, s:o*, s:o*, s:s*, s:s*, s:o*}", "kind",
			 kind_names[damage->kind], "offset", (json_int_t)damage->offset_bytes,
			 "region",
			 damage->kind == KVP_DAMAGE_ROOT ? NULL : json_integer(damage->region),
			 "records", damage->nr_records ? json_integer(damage->nr_records) : NULL,
			 "key", block ? kvp_key_text(&damage->key).text : NULL, "namespace",
			 block ? kvp_space_text(&damage->space).text : NULL, "bytes",
			 block ? json_integer(damage->value_bytes) : NULL);
}

static json_t *report_json(const struct check *check)
{
	const struct kvp_survey *survey = &check->survey;
	json_t *list = json_array();

	for (uint64_t i = 0; list && i < kvp_min(check->nr_found, MAX_LISTED); i++) {
		if (json_array_append_new(list, damage_json(&check->listed[i]))) {
			json_decref(list);
			return NULL;
		}
	}
	return json_pack("{s:o, s:b, s:b, s:b, s:I, s:I, s:I, s:I, s:I, s:o}", "path",
			 kvp_text_json(survey->image->path), "clean", !check->nr_found, "repaired",
			 check->repaired, "interrupted", survey->interrupted, "blocks",
			 (json_int_t)survey->nr_blocks, "bytes", (json_int_t)survey->value_bytes,
			 "checked_bytes", (json_int_t)survey->checked_bytes, "damaged_blocks",
			 (json_int_t)survey->nr_damaged_blocks, "problems",
			 (json_int_t)check->nr_found, "damage", list);
}

/* It counts as repaired only once the disk, read anew, shows that. */
static int repair(struct check *check)
{
	struct kvp_survey after = { .image = check->survey.image };
	int err = kvp_amend_repair(&check->survey);

	if (!err)
		err = kvp_survey_run(&after);
	if (!err && (after.nr_damaged || after.nr_blocks != check->survey.nr_blocks))
		err = kvp_fail(-EIO, "the repair did not hold: the disk may be failing");
	kvp_survey_free(&after);
	check->repaired = !err;
	return err;
}

static int run(struct check *check, bool repairing, struct kvp_store_args *args)
{
	int err = kvp_survey_run(&check->survey), status = KVP_EXIT_OK;

	if (err && err != -EBADMSG)
		return kvp_store_complain("fsck", err);
	for (unsigned int copy = 0; err && copy < 2; copy++)
		note_damage(check,
			    &(struct kvp_damage){ KVP_DAMAGE_ROOT,
						  .offset_bytes = kvp_disk_root_offset(copy) });
	if (!err && repairing && check->nr_found)
		err = repair(check);
	if (err)
		kvp_complain("fsck", kvp_error_message());
	if (args->json)
		status = kvp_store_report("fsck", args, report_json(check));
	else
		print_text(check);
	return check->nr_found && !check->repaired ? KVP_EXIT_FAILURE : status;
}

static int check_store(struct kvp_store_args *args, const char *path, void *context)
{
	const bool repairing = *(bool *)context;
	struct kvp_image image;
	struct check check = {
		.survey = { &image, .check_payloads = true, .found = note_damage,
			    .progress = tell_progress, .context = &check },
		.told_ns = kvp_now_ns(),
	};
	int status, err;

	err = kvp_image_open(path, repairing ? KVP_IMAGE_WRITE : KVP_IMAGE_READ, &image);
	if (err)
		return kvp_store_complain("fsck", err);
	status = run(&check, repairing, args);
	kvp_survey_free(&check.survey);
	kvp_image_close(&image);
	return status;
}

static void print_notes(FILE *out)
{
	fputs("\nThe exit status is 0 if the store is clean or has been repaired, 1 if it is\n"
	      "damaged or in use, and 2 if there is no store that this kvpager can read.\n",
	      out);
}

int kvp_fsck_main(int argc, char **argv)
{
	struct kvp_store_args args = { 0 };
	bool repairing = false;
	const struct kvp_option options[] = {
		kvp_store_path_option(&args),
		{ "repair", NULL, "drop the damaged blocks, and restore a damaged superblock",
		  .flag = &repairing },
		kvp_store_tenant_option(&args),
		kvp_store_json_option(&args),
	};
	const struct kvp_command command = {
		"fsck", "Check every block of a store. Without --repair it changes nothing.",
		options, ARRAY_SIZE(options), print_notes
	};
	int status;

	if (!kvp_store_args_parse(&command, &args, argc, argv, &status))
		return status;
	return kvp_store_for_each("fsck", &args, check_store, &repairing);
}
