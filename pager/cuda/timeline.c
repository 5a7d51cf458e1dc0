/* timeline.c - fences, as events that order work across streams. */
#include "pager/cuda/timeline.h"

cudaError_t kvp_timeline_open(struct kvp_timeline *timeline)
{
	return cudaStreamCreateWithFlags(&timeline->stream, cudaStreamNonBlocking);
}

void kvp_timeline_close(struct kvp_timeline *timeline)
{
	for (size_t i = 0; i < KVP_NR_EVENTS; i++)
		if (timeline->events[i])
			cudaEventDestroy(timeline->events[i]);
	if (timeline->stream)
		cudaStreamDestroy(timeline->stream);
}

cudaError_t kvp_timeline_lane(const struct kvp_timeline *timeline, const struct kvp_order *order,
			      struct kvp_lane *out)
{
	enum cudaStreamCaptureStatus status;
	cudaError_t error;

	*out = (struct kvp_lane){ .stream = timeline->stream };
	if (order->queue != KVP_QUEUE_CALLER)
		return cudaSuccess;
	*out = (struct kvp_lane){ .stream = order->stream, .is_callers = true };
	error = cudaStreamIsCapturing(out->stream, &status);
	if (!error && status != cudaStreamCaptureStatusNone)
		error = cudaErrorStreamCaptureUnsupported;
	return error ? error : cudaStreamGetId(out->stream, &out->id);
}

/* The earliest fence that stands for @fence and still has its event, or 0 if none is needed. */
static uint64_t pending(struct kvp_timeline *timeline, uint64_t fence)
{
	uint64_t last = timeline->last;

	if (kvp_min(fence, last) <= timeline->reached)
		return 0;
	return kvp_clamp(fence, kvp_excess(last + 1, KVP_NR_EVENTS), last);
}

static cudaEvent_t event_of(const struct kvp_timeline *timeline, uint64_t fence)
{
	return timeline->events[fence % KVP_NR_EVENTS];
}

static void note_reached(struct kvp_timeline *timeline, uint64_t fence)
{
	uint64_t known = timeline->reached;

	while (known < fence && !atomic_compare_exchange_weak(&timeline->reached, &known, fence))
		;
}

cudaError_t kvp_timeline_follow(struct kvp_timeline *timeline, cudaStream_t stream, uint64_t fence)
{
	fence = pending(timeline, fence);
	return fence ? cudaStreamWaitEvent(stream, event_of(timeline, fence), 0) : cudaSuccess;
}

cudaError_t kvp_timeline_catch_up_locked(struct kvp_timeline *timeline)
{
	cudaError_t error = cudaSuccess;

	if (timeline->stream_fence < timeline->last)
		error = kvp_timeline_follow(timeline, timeline->stream, KVP_FENCE_ALL);
	if (!error)
		timeline->stream_fence = timeline->last;
	return error;
}

cudaError_t kvp_timeline_join_locked(struct kvp_timeline *timeline, const struct kvp_lane *lane)
{
	cudaEvent_t *next = &timeline->events[(timeline->last + 1) % KVP_NR_EVENTS];
	cudaError_t error = *next ? cudaSuccess : kvp_event_create(next);

	if (error)
		return error;
	if (!lane->is_callers)
		return kvp_timeline_catch_up_locked(timeline);
	if (timeline->ends_on_caller && timeline->caller_id == lane->id)
		return cudaSuccess;
	return kvp_timeline_follow(timeline, lane->stream, KVP_FENCE_ALL);
}

cudaError_t kvp_timeline_mark_locked(struct kvp_timeline *timeline, const struct kvp_lane *lane)
{
	uint64_t fence = timeline->last + 1;
	cudaError_t error = cudaEventRecord(event_of(timeline, fence), lane->stream);

	/* Without an event, only this keeps later work from overtaking what was queued. */
	if (error && !cudaStreamSynchronize(lane->stream))
		note_reached(timeline, fence);
	timeline->ends_on_caller = lane->is_callers;
	timeline->caller_id = lane->id;
	if (!lane->is_callers)
		timeline->stream_fence = fence;
	timeline->last = fence;
	return error;
}

cudaError_t kvp_timeline_query(struct kvp_timeline *timeline, uint64_t fence)
{
	cudaError_t error;

	fence = pending(timeline, fence);
	if (!fence)
		return cudaSuccess;
	error = cudaEventQuery(event_of(timeline, fence));
	if (error)
		cudaGetLastError();
	else
		note_reached(timeline, fence);
	return error;
}

cudaError_t kvp_gpu_wait(struct kvp_gpu *gpu, uint64_t fence)
{
	struct kvp_timeline *timeline = &gpu->timeline;
	cudaError_t error;

	fence = pending(timeline, fence);
	gpu->host_syncs += fence != 0;
	if (!kvp_timeline_query(timeline, fence))
		return cudaSuccess;
	error = kvp_event_wait(event_of(timeline, fence));
	if (!error)
		note_reached(timeline, fence);
	return error;
}

cudaError_t kvp_gpu_wait_if_behind(struct kvp_gpu *gpu, uint64_t fence)
{
	return kvp_timeline_query(&gpu->timeline, fence) ? kvp_gpu_wait(gpu, fence) : cudaSuccess;
}
