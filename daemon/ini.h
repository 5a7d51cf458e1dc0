/* ini.h - the syntax of an INI file, as people type it. */
#ifndef KVP_DAEMON_INI_H
#define KVP_DAEMON_INI_H

#include <stdbool.h>

/* A section's heading if @key is NULL. The texts are the visitor's to change, but not to keep. */
struct kvp_ini_entry {
	int line;
	char *key; /* in lower case, with '-' for '_' and spaces */
	char *value; /* or what is between the brackets */
	bool may_be_cut; /* it has no quotes, and what looks like a comment follows */
};

typedef int kvp_ini_visit_fn(void *context, struct kvp_ini_entry *entry);

/* Stops at the first error, its own or @visit's, and sets *@line to where that was. */
int kvp_ini_parse(const char *text, kvp_ini_visit_fn *visit, void *context, int *line);

/* Cuts blanks off both ends. */
char *kvp_ini_trim(char *text);

#endif
