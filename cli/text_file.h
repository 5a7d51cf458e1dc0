/* text_file.h - read a small file that a person wrote. */
#ifndef KVP_CLI_TEXT_FILE_H
#define KVP_CLI_TEXT_FILE_H

#define KVP_MAX_TEXT_FILE_BYTES (1u << 20)

/* Gives it without a byte-order mark, and as UTF-8 whatever that said. The caller frees *@out. */
int kvp_text_file_read(const char *path, char **out);

/* The same for a file of one line, which comes without its ending and has no blank at either end.
 */
int kvp_password_file_read(const char *path, char **out);

#endif
