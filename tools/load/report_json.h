/* report_json.h - the parts that the JSON reports of embedded loads have in common. */
#ifndef KVP_TOOLS_LOAD_REPORT_JSON_H
#define KVP_TOOLS_LOAD_REPORT_JSON_H

#include <jansson.h>
#include <stdio.h>

#include "tools/load/config.h"
#include "tools/load/verify.h"

/* Remembers a failed allocation, so that no key goes missing unnoticed. */
struct kvp_json {
	json_t *object;
	bool failed;
};

/* Takes @value over. */
void kvp_json_put(struct kvp_json *json, const char *key, json_t *value);
void kvp_json_put_count(struct kvp_json *json, const char *key, uint64_t value);

/* @failure is NULL for a run that succeeded. */
void kvp_json_put_verdicts(struct kvp_json *json, const struct kvp_verdicts *verdicts,
			   const char *failure, bool interrupted);
void kvp_json_put_setup(struct kvp_json *json, const struct kvp_load_config *config,
			const struct kvp_stats *final, const char *device_name);
/* Occupancy is from @loaded; peaks and counters are from @final. */
void kvp_json_put_pager(struct kvp_json *json, const struct kvp_stats *loaded,
			const struct kvp_stats *final);
void kvp_json_put_recall(struct kvp_json *json, const struct kvp_stats *stats);

/* Also frees the object. Returns 0, or -1 if it could not be built or written. */
int kvp_json_print(struct kvp_json *json, FILE *out);

#endif
