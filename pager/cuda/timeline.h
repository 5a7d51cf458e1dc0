/* timeline.h - fences, as events that order work across streams. The device must be entered. */
#ifndef KVP_PAGER_CUDA_TIMELINE_H
#define KVP_PAGER_CUDA_TIMELINE_H

#include "pager/cuda/gpu.h"

/* The stream that some work is on. */
struct kvp_lane {
	cudaStream_t stream;
	bool is_callers;
	unsigned long long id; /* if it is a caller's */
};

cudaError_t kvp_timeline_open(struct kvp_timeline *timeline);
/* Also after a failed open. All work must have ended. */
void kvp_timeline_close(struct kvp_timeline *timeline);

/* Refuses a stream that is being captured: a graph would replay stale tables. */
cudaError_t kvp_timeline_lane(const struct kvp_timeline *timeline, const struct kvp_order *order,
			      struct kvp_lane *out);

/* Puts our own stream after all work so far. */
cudaError_t kvp_timeline_catch_up_locked(struct kvp_timeline *timeline);

/* Work that is queued on @lane between these two gets fence last + 1, even if the second fails. */
cudaError_t kvp_timeline_join_locked(struct kvp_timeline *timeline, const struct kvp_lane *lane);
cudaError_t kvp_timeline_mark_locked(struct kvp_timeline *timeline, const struct kvp_lane *lane);

/* Makes a stream that is not on the timeline wait for @fence. */
cudaError_t kvp_timeline_follow(struct kvp_timeline *timeline, cudaStream_t stream, uint64_t fence);

/* cudaErrorNotReady if @fence is not reached. */
cudaError_t kvp_timeline_query(struct kvp_timeline *timeline, uint64_t fence);

/* Counts a wait unless @fence is known to be reached, so that a fast device does not hide one. */
cudaError_t kvp_gpu_wait(struct kvp_gpu *gpu, uint64_t fence);
/* For work that should be long done. It counts only if it blocks. */
cudaError_t kvp_gpu_wait_if_behind(struct kvp_gpu *gpu, uint64_t fence);

#endif
