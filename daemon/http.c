/*
 * http.c - answer scrapers and probes.
 *
 * evhttp bounds neither the number of its connections nor their age, and their descriptors are
 * those that tenants need. So each has a slot here, which keeps a reference to its bufferevent.
 */
#include "daemon/http.h"

#include <errno.h>
#include <event2/buffer.h>
#include <event2/bufferevent.h>
#include <event2/event.h>
#include <event2/http.h>
#include <event2/listener.h>
#include <event2/thread.h>
#include <sodium.h>
#include <stdlib.h>

#include "base/error.h"
#include "base/util.h"
#include "daemon/log.h"
#include "daemon/metrics.h"

#define MAX_CONNECTIONS 32
#define MAX_AGE_NS UINT64_C(30000000000)
#define MAX_HEADER_BYTES 8192
#define SWEEP_US 200000
#define UNAUTHORIZED 401

struct slot {
	struct bufferevent *stream;
	uint64_t opened_ns;
};

struct kvp_http {
	struct kvp_daemon *daemon;
	struct event_base *base;
	struct evhttp *server;
	struct evconnlistener *listener;
	struct event *sweeper;
	pthread_t thread;
	struct slot slots[MAX_CONNECTIONS]; /* oldest first */
	uint32_t nr_slots;

	pthread_mutex_t lock;
	struct kvp_secret password;
};

/* Whatever the user's name. */
static struct kvp_secret basic_password(const char *encoded)
{
	unsigned char pair[2 * KVP_MAX_SECRET_BYTES], *colon;
	size_t len;

	if (sodium_base642bin(pair, sizeof(pair), encoded, strlen(encoded), " ", &len, NULL,
			      sodium_base64_VARIANT_ORIGINAL))
		return (struct kvp_secret){ 0 };
	colon = memchr(pair, ':', len);
	return colon ? kvp_secret_of(colon + 1, pair + len - colon - 1) : (struct kvp_secret){ 0 };
}

static bool is_authorized(struct kvp_http *http, struct evhttp_request *request)
{
	const char *text =
		evhttp_find_header(evhttp_request_get_input_headers(request), "Authorization");
	struct kvp_secret given = { 0 };
	bool matches;

	if (text && !strncasecmp(text, "Bearer ", 7))
		given = kvp_secret_of(text + 7, strlen(text + 7));
	else if (text && !strncasecmp(text, "Basic ", 6))
		given = basic_password(text + 6);
	pthread_mutex_lock(&http->lock);
	matches = !http->password.is_set || kvp_secret_matches(&http->password, &given);
	pthread_mutex_unlock(&http->lock);
	return matches;
}

static void reply(struct evhttp_request *request, int status, const char *text)
{
	struct evkeyvalq *headers = evhttp_request_get_output_headers(request);

	evhttp_add_header(headers, "Content-Type", "text/plain; version=0.0.4; charset=utf-8");
	evhttp_add_header(headers, "Connection", "close");
	if (status == UNAUTHORIZED)
		evhttp_add_header(headers, "WWW-Authenticate", "Basic realm=\"kvpagerd\"");
	if (evhttp_request_get_command(request) != EVHTTP_REQ_HEAD &&
	    evbuffer_add(evhttp_request_get_output_buffer(request), text, strlen(text)))
		status = HTTP_INTERNAL;
	evhttp_send_reply(request, status, NULL, NULL);
}

static void send_metrics(struct kvp_http *http, struct evhttp_request *request)
{
	char *text = NULL;
	size_t len;
	FILE *out = open_memstream(&text, &len);
	bool failed = !out || kvp_metrics_write(http->daemon, out) || ferror(out);

	if ((out && fclose(out)) || failed)
		reply(request, HTTP_INTERNAL, "out of memory\n");
	else
		reply(request, HTTP_OK, text);
	free(text);
}

static void answer(struct evhttp_request *request, void *arg)
{
	const char *path = evhttp_uri_get_path(evhttp_request_get_evhttp_uri(request));
	struct kvp_http *http = arg;
	bool is_health = path && (!strcmp(path, "/health") || !strcmp(path, "/healthz"));

	if (is_health && kvp_listener_is_healthy(http->daemon->listener))
		reply(request, HTTP_OK, "ok\n");
	else if (is_health)
		reply(request, HTTP_SERVUNAVAIL, "not accepting connections\n");
	else if (!path || strcmp(path, "/metrics") != 0)
		reply(request, HTTP_NOTFOUND, "try /metrics or /health\n");
	else if (!is_authorized(http, request))
		reply(request, UNAUTHORIZED, "a password is required\n");
	else
		send_metrics(http, request);
}

/* Freeing a bufferevent takes its callbacks away, whoever else has a reference. */
static bool has_ended(struct bufferevent *stream)
{
	bufferevent_event_cb on_event;

	bufferevent_getcb(stream, NULL, NULL, &on_event, NULL);
	return !on_event;
}

static void drop_ended(struct kvp_http *http)
{
	uint32_t nr_kept = 0;

	for (uint32_t i = 0; i < http->nr_slots; i++) {
		if (has_ended(http->slots[i].stream))
			bufferevent_decref(http->slots[i].stream);
		else
			http->slots[nr_kept++] = http->slots[i];
	}
	http->nr_slots = nr_kept;
}

static void sweep(evutil_socket_t fd, short what, void *arg)
{
	struct kvp_http *http = arg;

	(void)fd, (void)what;
	drop_ended(http);
	for (uint32_t i = 0; i < http->nr_slots; i++)
		if (http->slots[i].opened_ns + MAX_AGE_NS < kvp_now_ns() ||
		    (!i && http->nr_slots == MAX_CONNECTIONS))
			bufferevent_trigger_event(http->slots[i].stream,
						  BEV_EVENT_READING | BEV_EVENT_TIMEOUT, 0);
	drop_ended(http);
	if (http->nr_slots < MAX_CONNECTIONS)
		evconnlistener_enable(http->listener);
}

static struct bufferevent *open_stream(struct event_base *base, void *arg)
{
	struct bufferevent *stream = bufferevent_socket_new(base, -1, BEV_OPT_CLOSE_ON_FREE);
	struct kvp_http *http = arg;

	if (stream && http->nr_slots < MAX_CONNECTIONS) {
		bufferevent_incref(stream);
		/* evhttp goes on reading while it writes. */
		bufferevent_setwatermark(stream, EV_READ, 0, 2 * MAX_HEADER_BYTES);
		http->slots[http->nr_slots++] = (struct slot){ stream, kvp_now_ns() };
	}
	if (http->nr_slots == MAX_CONNECTIONS) {
		evconnlistener_disable(http->listener);
		event_active(http->sweeper, EV_TIMEOUT, 0);
	}
	return stream;
}

/* Until the next sweep: the socket stays readable. */
static void pause_accepting(struct evconnlistener *listener, void *arg)
{
	(void)arg;
	kvp_log_sparingly("cannot accept a scraper: %s", kvp_strerror(-errno));
	evconnlistener_disable(listener);
}

static void *run(void *base)
{
	event_base_dispatch(base);
	return NULL;
}

static bool assemble(struct kvp_http *http)
{
	if (evthread_use_pthreads())
		return false;
	http->base = event_base_new();
	if (!http->base)
		return false;
	http->server = evhttp_new(http->base);
	http->sweeper = event_new(http->base, -1, EV_PERSIST, sweep, http);
	if (!http->server || !http->sweeper ||
	    event_add(http->sweeper, &(struct timeval){ 0, SWEEP_US }))
		return false;
	evhttp_set_allowed_methods(http->server, EVHTTP_REQ_GET | EVHTTP_REQ_HEAD);
	evhttp_set_max_headers_size(http->server, MAX_HEADER_BYTES);
	evhttp_set_max_body_size(http->server, 0);
	evhttp_set_gencb(http->server, answer, http);
	evhttp_set_bevcb(http->server, open_stream, http);
	http->listener = evconnlistener_new(http->base, NULL, NULL, LEV_OPT_CLOSE_ON_EXEC, 0,
					    http->daemon->metrics_endpoint.fd);
	if (!http->listener)
		return false;
	evconnlistener_set_error_cb(http->listener, pause_accepting);
	if (evhttp_bind_listener(http->server, http->listener))
		return true;
	evconnlistener_free(http->listener);
	return false;
}

static void destroy(struct kvp_http *http)
{
	if (http->server)
		evhttp_free(http->server);
	drop_ended(http);
	if (http->sweeper)
		event_free(http->sweeper);
	if (http->base)
		event_base_free(http->base);
	pthread_mutex_destroy(&http->lock);
	free(http);
}

int kvp_http_start(struct kvp_daemon *daemon, const struct kvp_secret *password,
		   struct kvp_http **out)
{
	struct kvp_http *http = calloc(1, sizeof(*http));
	int err;

	if (!http)
		return kvp_fail(-ENOMEM, "the system refused memory for the metrics");
	http->daemon = daemon;
	http->password = *password;
	pthread_mutex_init(&http->lock, NULL);
	err = assemble(http) ? kvp_thread_start(&http->thread, "kvp-metrics", run, http->base) :
			       kvp_fail(-ENOMEM, "libevent could not start the metrics' server");
	if (err)
		destroy(http);
	else
		*out = http;
	return err;
}

void kvp_http_stop(struct kvp_http *http)
{
	if (!http)
		return;
	event_base_loopexit(http->base, NULL);
	pthread_join(http->thread, NULL);
	destroy(http);
}

void kvp_http_set_password(struct kvp_http *http, const struct kvp_secret *password)
{
	pthread_mutex_lock(&http->lock);
	http->password = *password;
	pthread_mutex_unlock(&http->lock);
}
