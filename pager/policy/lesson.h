/* lesson.h - bring a lesson from a device to the host, now or by mail. */
#ifndef KVP_PAGER_POLICY_LESSON_H
#define KVP_PAGER_POLICY_LESSON_H

#include "pager/courier.h"
#include "pager/policy/observe.h"

/* The room for its queries and outputs, a multiple of 64. */
uint64_t kvp_lesson_rows_bytes(const struct kvp_lesson *lesson);

/* Called without the lock, after the unit's finish is queued. Points the rows at their copies. */
void kvp_lesson_fetch(struct kvp_lesson *lesson, char *to, struct kvp_courier *courier);

struct kvp_lesson_letter;

/*
 * Needs the lock, and may sleep: see M3. Sets lesson->weights, if it has any, to where the
 * device must leave them. NULL if there is no room, so that the lesson must be skipped.
 */
struct kvp_lesson_letter *kvp_lesson_address(struct kvp_lesson *lesson);

/* The same as kvp_lesson_fetch(), and hands the letter to @courier. */
void kvp_lesson_send(struct kvp_lesson_letter *letter, struct kvp_courier *courier);

/* Instead of that, with the lock. Work up to @fence may still write to it. */
void kvp_lesson_discard(struct kvp_lesson_letter *letter, uint64_t fence);

#endif
