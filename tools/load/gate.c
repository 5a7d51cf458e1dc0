/* gate.c - keep verification out of the measurements. */
#include "tools/load/gate.h"

void kvp_gate_init(struct kvp_gate *gate, const struct kvp_gate_hooks *hooks)
{
	*gate = (struct kvp_gate){
		.hooks = *hooks,
		.updated_wall_ns = hooks->wall_ns(hooks->context),
	};
	pthread_mutex_init(&gate->lock, NULL);
	pthread_cond_init(&gate->changed, NULL);
}

void kvp_gate_destroy(struct kvp_gate *gate)
{
	pthread_cond_destroy(&gate->changed);
	pthread_mutex_destroy(&gate->lock);
}

/* Must precede every change to the counts, since they set the clock's rate. */
static void advance_locked(struct kvp_gate *gate)
{
	uint64_t now_ns = gate->hooks.wall_ns(gate->hooks.context);
	uint64_t passed_ns = now_ns - gate->updated_wall_ns;
	uint32_t nr_held = gate->nr_verifying + gate->nr_blocked;

	if (nr_held)
		passed_ns = passed_ns * gate->nr_serving / (gate->nr_serving + nr_held);
	gate->clock_ns += passed_ns;
	gate->updated_wall_ns = now_ns;
}

static void start_serving_locked(struct kvp_gate *gate)
{
	gate->nr_blocked++;
	while (gate->nr_verifying) {
		pthread_cond_wait(&gate->changed, &gate->lock);
		advance_locked(gate);
	}
	gate->nr_blocked--;
	gate->nr_serving++;
}

static void stop_serving_locked(struct kvp_gate *gate)
{
	if (--gate->nr_serving || !gate->nr_verifying)
		return;
	gate->paused = true;
	gate->hooks.on_pause(gate->hooks.context, true);
	pthread_cond_broadcast(&gate->changed);
}

static void lock(struct kvp_gate *gate)
{
	pthread_mutex_lock(&gate->lock);
	advance_locked(gate);
}

void kvp_gate_enter(struct kvp_gate *gate)
{
	lock(gate);
	start_serving_locked(gate);
	pthread_mutex_unlock(&gate->lock);
}

void kvp_gate_leave(struct kvp_gate *gate)
{
	lock(gate);
	stop_serving_locked(gate);
	pthread_mutex_unlock(&gate->lock);
}

void kvp_gate_pause(struct kvp_gate *gate)
{
	lock(gate);
	gate->nr_verifying++;
	stop_serving_locked(gate);
	while (!gate->paused)
		pthread_cond_wait(&gate->changed, &gate->lock);
	pthread_mutex_unlock(&gate->lock);
}

void kvp_gate_resume(struct kvp_gate *gate)
{
	lock(gate);
	if (!--gate->nr_verifying) {
		gate->paused = false;
		gate->hooks.on_pause(gate->hooks.context, false);
		pthread_cond_broadcast(&gate->changed);
	}
	start_serving_locked(gate);
	pthread_mutex_unlock(&gate->lock);
}

uint64_t kvp_gate_clock_ns(struct kvp_gate *gate)
{
	uint64_t clock_ns;

	lock(gate);
	clock_ns = gate->clock_ns;
	pthread_mutex_unlock(&gate->lock);
	return clock_ns;
}
