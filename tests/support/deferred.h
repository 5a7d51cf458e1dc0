/*
 * deferred.h - a backend that is as awkward as the seam allows.
 *
 * Its frames fault when the host touches them, and work that touches ordinary host memory
 * fails the test. Work runs only when it is waited for, and then the newer queue goes first
 * wherever no fence forbids it. Whatever a hook must consume, it copies at once.
 */
#ifndef KVP_TESTS_SUPPORT_DEFERRED_H
#define KVP_TESTS_SUPPORT_DEFERRED_H

#include "pager/plugin.h"

struct kvp_backend *deferred_open(void);

/* Streams and memory on the one device that all such backends of a process share. */
extern const struct kvp_guest_ops deferred_guest_ops;

/* Where the bytes of a device address really are. */
void *deferred_resolve(struct kvp_backend *backend, const void *address);

/* The @nth piece of work from now, counting from 1, is refused with -EIO. 0: none. */
void deferred_fail_nth(struct kvp_backend *backend, unsigned int nth);

/* Takes that back, and says whether the piece came. A sweep ends when it does not. */
bool deferred_stop_failing(struct kvp_backend *backend);

/* How many pieces it has been given. */
unsigned int deferred_nr_pieces(struct kvp_backend *backend);

#endif
