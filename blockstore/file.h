/* file.h - open files for direct I/O. */
#ifndef KVP_BLOCKSTORE_FILE_H
#define KVP_BLOCKSTORE_FILE_H

#include <stdint.h>

/* Creates @dir and its parents, where they are missing. Sets no message. */
int kvp_file_make_folder(const char *dir);

/* Creates a file without a name in @dir, and @dir itself if it is missing. */
int kvp_file_open_private(const char *dir, int *fd);

/*
 * flock(LOCK_EX), or -EWOULDBLOCK. It waits a little for shared locks, which those who only
 * look at a store take for a moment. Sets no message.
 */
int kvp_file_lock(int fd);

/* Turns O_DIRECT on and gives the alignment it needs, or says why the file stays buffered. */
int kvp_file_go_direct(int fd, uint32_t *align_bytes);

#endif
