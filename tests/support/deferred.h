/*
 * deferred.h - a backend that is as awkward as the seam allows.
 *
 * Its frames fault when the host touches them. Work runs only when a fence is
 * waited for, and then the newer queue goes first wherever no fence forbids it.
 */
#ifndef KVP_TESTS_SUPPORT_DEFERRED_H
#define KVP_TESTS_SUPPORT_DEFERRED_H

#include "pager/backend.h"

struct kvp_backend *deferred_open(void);

/* Where the bytes of a frame address really are. */
void *deferred_resolve(struct kvp_backend *backend, const void *address);

/* The @nth piece of work from now, counting from 1, is refused with -EIO. 0: none. */
void deferred_fail_nth(struct kvp_backend *backend, unsigned int nth);

#endif
