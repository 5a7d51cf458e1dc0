/* text.h - show text that a user supplied without letting it act on a terminal or a parser. */
#ifndef KVP_CLI_TEXT_H
#define KVP_CLI_TEXT_H

#include <jansson.h>
#include <stdbool.h>
#include <stdio.h>

/* Writes @text with control characters and bytes that are not UTF-8 spelled \xNN. */
void kvp_text_print(FILE *out, const char *text);

bool kvp_text_is_utf8(const char *text);

/* What a user types before @command: "kvpager ", or nothing if it is a program, as kvpagerd is. */
const char *kvp_command_prefix(const char *command);

/* Prints "kvpager COMMAND: MESSAGE" on stderr, escaped likewise. */
void kvp_complain(const char *command, const char *message);

/* A JSON string, with bytes that are not UTF-8 spelled \xNN. NULL gives JSON's null. */
json_t *kvp_text_json(const char *text);

#endif
