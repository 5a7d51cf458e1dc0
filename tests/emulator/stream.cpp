/*
 * stream.cpp - streams and events.
 *
 * A stream runs only when something waits for it, and only that far. Work that depends
 * on another stream without saying so therefore runs too early, and a query never helps it.
 */
#include <deque>
#include <map>
#include <memory>
#include <vector>

#include "tests/emulator/memory.h"
#include "tests/emulator/runtime.h"

namespace emu
{

struct stream;

/* The moment at which a stream has done @nr_steps. */
struct point {
	std::shared_ptr<stream> of;
	uint64_t nr_steps;
};

struct step {
	point after;
	std::function<void()> work;
	bool bookkeeping;
};

struct stream {
	uint64_t id;
	int device;
	bool follows_default;
	uint64_t nr_done;
	std::deque<step> steps;
};

struct event {
	int device;
	point at;
};

/* Handles are never used again, so that a stale one is recognized. */
struct stream_state {
	std::map<cudaStream_t, std::shared_ptr<stream>> streams;
	std::vector<std::shared_ptr<stream>> destroyed; /* with work left */
	std::shared_ptr<stream> defaults[MAX_DEVICES];
	std::map<cudaEvent_t, event> events;
	uint64_t last_id;
	char *last_handle = (char *)0x1000;
};

static stream_state &state = *new stream_state();

static std::shared_ptr<stream> create_stream(int device, bool follows_default)
{
	return std::make_shared<stream>(stream{ ++state.last_id, device, follows_default, 0, {} });
}

static std::shared_ptr<stream> &default_stream(int device)
{
	if (!state.defaults[device])
		state.defaults[device] = create_stream(device, false);
	return state.defaults[device];
}

static std::shared_ptr<stream> &find(cudaStream_t handle)
{
	auto entry = state.streams.find(handle);

	if (!handle || handle == cudaStreamLegacy)
		return default_stream(current_device());
	if (entry == state.streams.end())
		fault("the stream %p does not exist", handle);
	return entry->second;
}

static event &find(cudaEvent_t handle)
{
	auto entry = state.events.find(handle);

	if (entry == state.events.end())
		fault("the event %p does not exist", handle);
	return entry->second;
}

static point end_of(const std::shared_ptr<stream> &queue)
{
	return { queue, queue->nr_done + queue->steps.size() };
}

/* Steps that only wait for what has happened are as good as done. */
static bool is_reached(const point &at)
{
	for (uint64_t i = 0; at.of && at.of->nr_done + i < at.nr_steps; i++) {
		const step &next = at.of->steps[i];

		if (next.work || !is_reached(next.after))
			return false;
	}
	return true;
}

/* With a stack of its own, since streams can wait for each other many thousands deep. */
static void reach(const point &goal)
{
	auto is_behind = [](const point &at) { return at.of && at.of->nr_done < at.nr_steps; };
	std::vector<point> goals = { goal };

	while (!goals.empty()) {
		if (!is_behind(goals.back())) {
			goals.pop_back();
			continue;
		}

		stream &queue = *goals.back().of;
		step &next = queue.steps.front();

		if (is_behind(next.after)) {
			goals.push_back(next.after);
			continue;
		}
		if (next.work && (next.bookkeeping || !runtime.sticky_error)) {
			heap_open();
			next.work();
		}
		queue.steps.pop_front();
		queue.nr_done++;
	}
}

static void wait_for(stream &queue, const point &at)
{
	if (at.of && at.of.get() != &queue && at.of->nr_done < at.nr_steps)
		queue.steps.push_back({ at, nullptr, false });
}

static bool is_capturing(cudaStream_t handle)
{
	return handle && handle == runtime.capturing_stream;
}

/* The default stream and those that are not non-blocking wait for each other. */
static std::shared_ptr<stream> &join(cudaStream_t handle)
{
	std::shared_ptr<stream> &queue = find(handle);

	if (is_capturing(handle))
		fault("the stream %p is used while it is capturing", handle);
	if (queue->follows_default)
		wait_for(*queue, end_of(default_stream(queue->device)));
	if (queue != default_stream(queue->device))
		return queue;
	for (const auto &[other_handle, other] : state.streams)
		if (other->follows_default && other->device == queue->device)
			wait_for(*queue, end_of(other));
	return queue;
}

void enqueue(cudaStream_t handle, std::function<void()> work, bool bookkeeping)
{
	join(handle)->steps.push_back({ {}, std::move(work), bookkeeping });
	if (runtime.eager)
		drain(handle);
}

void drain(cudaStream_t handle)
{
	reach(end_of(join(handle)));
}

/* The newest first, which is the less natural order. */
void drain_all()
{
	for (auto entry = state.streams.rbegin(); entry != state.streams.rend(); entry++)
		reach(end_of(entry->second));
	for (; !state.destroyed.empty(); state.destroyed.pop_back())
		reach(end_of(state.destroyed.back()));
	for (int device = 0; device < MAX_DEVICES; device++)
		reach(end_of(default_stream(device)));
}

int device_of(cudaStream_t handle)
{
	return find(handle)->device;
}

template <typename Body> static cudaError_t synchronize(const void *caller, Body body)
{
	return call(KVP_EMU_SYNC, [&] {
		runtime.counts.blocking_calls++;
		if (!is_skipped(KVP_EMU_SYNC, caller))
			body();
		return cudaSuccess;
	});
}

} // namespace emu

using namespace emu;

cudaError_t cudaStreamCreateWithFlags(cudaStream_t *pStream, unsigned flags)
{
	return call(KVP_EMU_ANY, [&] {
		*pStream = (cudaStream_t)++state.last_handle;
		state.streams[*pStream] =
			create_stream(current_device(), !(flags & cudaStreamNonBlocking));
		runtime.counts.nr_streams++;
		return cudaSuccess;
	});
}

/* A priority promises no order. */
cudaError_t cudaStreamCreateWithPriority(cudaStream_t *pStream, unsigned flags, int)
{
	return cudaStreamCreateWithFlags(pStream, flags);
}

cudaError_t cudaStreamDestroy(cudaStream_t stream)
{
	return release_call([&] {
		if (!stream || stream == cudaStreamLegacy)
			return cudaErrorInvalidResourceHandle;
		if (!find(stream)->steps.empty())
			state.destroyed.push_back(find(stream));
		state.streams.erase(stream);
		runtime.counts.nr_streams--;
		return cudaSuccess;
	});
}

cudaError_t cudaStreamQuery(cudaStream_t stream)
{
	return call(NEVER_FAILS, [&] {
		return is_reached(end_of(find(stream))) ? cudaSuccess : cudaErrorNotReady;
	});
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus *pCaptureStatus)
{
	return call(NEVER_FAILS, [&] {
		find(stream);
		*pCaptureStatus = is_capturing(stream) ? cudaStreamCaptureStatusActive :
							 cudaStreamCaptureStatusNone;
		return cudaSuccess;
	});
}

cudaError_t cudaStreamGetId(cudaStream_t hStream, unsigned long long *streamId)
{
	return call(NEVER_FAILS, [&] {
		*streamId = find(hStream)->id;
		return cudaSuccess;
	});
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream)
{
	return synchronize(__builtin_return_address(0), [&] { drain(stream); });
}

cudaError_t cudaDeviceSynchronize()
{
	return synchronize(__builtin_return_address(0), drain_all);
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned)
{
	const void *caller = __builtin_return_address(0);

	return call(KVP_EMU_DEPENDENCY, [&] {
		if (!is_skipped(KVP_EMU_DEPENDENCY, caller))
			wait_for(*find(stream), find(event).at);
		return cudaSuccess;
	});
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned)
{
	return call(KVP_EMU_ANY, [&] {
		*event = (cudaEvent_t)++state.last_handle;
		state.events[*event] = { current_device(), {} };
		runtime.counts.nr_events++;
		return cudaSuccess;
	});
}

cudaError_t cudaEventDestroy(cudaEvent_t event)
{
	return release_call([&] {
		find(event);
		state.events.erase(event);
		runtime.counts.nr_events--;
		return cudaSuccess;
	});
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream)
{
	return call(KVP_EMU_ANY, [&] {
		if (find(event).device != device_of(stream))
			return cudaErrorInvalidResourceHandle;
		find(event).at = end_of(join(stream));
		return cudaSuccess;
	});
}

cudaError_t cudaEventQuery(cudaEvent_t event)
{
	return call(NEVER_FAILS,
		    [&] { return is_reached(find(event).at) ? cudaSuccess : cudaErrorNotReady; });
}

cudaError_t cudaEventSynchronize(cudaEvent_t event)
{
	return synchronize(__builtin_return_address(0), [&] { reach(find(event).at); });
}
