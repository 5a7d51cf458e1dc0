/* live.h - what the commands that ask a running daemon share. */
#ifndef KVP_TOOLS_STORE_LIVE_H
#define KVP_TOOLS_STORE_LIVE_H

#include "tools/store/common.h"

struct kvp_live_args {
	const char *socket; /* NULL: the default */
	const char *tenant, *password_file;
	bool json;
};

/* A report on the tenants, after setting @ram_bytes unless that is 0. The caller releases it. */
int kvp_live_ask(const struct kvp_live_args *args, uint64_t ram_bytes, json_t **report);

/* Asks, and prints the report. Returns an exit status, as does the next. */
int kvp_live_show(const char *command, const struct kvp_live_args *args, uint64_t ram_bytes);

/* Prints a line each @seconds, @count times or without end. */
int kvp_live_watch(const struct kvp_live_args *args, double seconds, uint32_t count);

/* Whether asking again could help. */
bool kvp_live_is_absence(int err);

/* 0 if it has none. */
uint64_t kvp_live_figure(const json_t *tenant, const char *key);

#endif
