// The stand-in's streams, events and captures.
#include <pthread.h>
#include <stdlib.h>

#include "model.h"

struct Event {
    Context *context;
    int generation;
    Clock clock;
};

Clock finished;

static Stream streams[MOST_STREAMS];
static int last_id, handles;
// On each stream, the first work that waits for `model_send`, or zero.
static Clock receives;
// All the work of each GPU, that of destroyed streams included.
static Clock queued[GPUS];
static int global_captures;
static __thread int capture_mode = GLOBAL_MODE;
static __thread Stream *per_thread[GPUS];
static pthread_key_t thread_end;

static void merge(Clock *into, const Clock *from) {
    for (int id = 0; id <= last_id; id++)
        if (from->of[id] > into->of[id]) into->of[id] = from->of[id];
}

static bool is_finished(const Clock *clock) {
    for (int id = 0; id <= last_id; id++)
        if (clock->of[id] > finished.of[id]) return false;
    return true;
}

static void finish(const Clock *clock) {
    for (int id = 0; id <= last_id; id++)
        if (receives.of[id] && clock->of[id] >= receives.of[id])
            fault("deadlock: the host waits for a stream that follows a receive");
    merge(&finished, clock);
}

// Takes the first free handle, so that a destroyed stream's comes back at once.
static Stream *create(bool blocking) {
    if (++last_id == MOST_STREAMS) fault("too many streams");
    Stream *stream = streams;
    while (stream->alive) stream++;
    handles += stream == streams + handles;
    *stream = (Stream){.alive = true, .blocking = blocking, .id = last_id, .context = current};
    stream->generation = current->generation;
    return stream;
}

static int end_per_thread_streams(void) {
    CALL;
    for (int gpu = 0; gpu < GPUS; gpu++)
        if (per_thread[gpu]) per_thread[gpu]->alive = false, per_thread[gpu] = NULL;
    return 0;
}

// The second round of destructors comes after the program's own.
static void at_thread_end(void *round) {
    if (round == (void *)1)
        pthread_setspecific(thread_end, (void *)2);
    else
        end_per_thread_streams();
}

__attribute__((constructor)) static void watch_threads(void) {
    pthread_key_create(&thread_end, at_thread_end);
}

Stream *resolve(Stream *handle) {
    if (handle <= PER_THREAD && !current) fault("a built-in stream was used with no context");
    if (handle == PER_THREAD) {
        Stream **own = &per_thread[current->gpu];
        if (!*own || (*own)->context != current) *own = create(true);
        pthread_setspecific(thread_end, (void *)1);
        handle = *own;
    } else if (handle < PER_THREAD) {
        handle = current->legacy = current->legacy ? current->legacy : create(false);
    }
    if (!handle->alive || handle->generation != handle->context->generation)
        fault("a destroyed stream was used");
    return handle;
}

// Anything on the legacy stream follows all blocking streams, and they follow it.
static void begin_operation(Stream *stream) {
    Stream *legacy = stream->context->legacy;
    if (stream->blocking && legacy) merge(&stream->clock, &legacy->clock);
    for (Stream *other = streams; stream == legacy && other < streams + handles; other++) {
        if (!other->blocking || other->context != stream->context) continue;
        if (other->capturing) fault("the legacy stream broke a capture");
        merge(&stream->clock, &other->clock);
    }
}

uint32_t queue_work(Stream *stream) {
    begin_operation(stream);
    stream->clock.of[stream->id]++;
    merge(&queued[stream->context->gpu], &stream->clock);
    return stream->clock.of[stream->id];
}

static int receive(Stream *handle) {
    CALL;
    Stream *stream = resolve(handle);
    return receives.of[stream->id] = queue_work(stream), 0;
}

static int send(void) {
    CALL;
    return receives = (Clock){0}, 0;
}

void model_receive(Stream *stream) { receive(stream); }
void model_send(void) { send(); }

void forbid_in_capture(void) {
    if (global_captures && capture_mode != RELAXED_MODE) fault("a call broke a global capture");
}

int cuThreadExchangeStreamCaptureMode(int *mode) {
    int before = capture_mode;
    return capture_mode = *mode, *mode = before, 0;
}

int cuStreamBeginCapture_v2(Stream *stream, int mode) {
    CALL;
    if (mode != GLOBAL_MODE) fault("only global captures are modelled");
    return resolve(stream)->capturing = true, global_captures++, 0;
}

int cuStreamEndCapture(Stream *stream, void **graph) {
    CALL;
    return resolve(stream)->capturing = false, global_captures--, 0;
}

int cuStreamIsCapturing(Stream *stream, int *status) {
    CALL;
    return *status = resolve(stream)->capturing, 0;
}

int cuStreamCreate(Stream **stream, unsigned flags) {
    CALL_IN_CONTEXT;
    forbid_in_capture();
    counters[STREAMS_CREATED]++;
    return *stream = create(flags == BLOCKING), 0;
}

int cuStreamDestroy_v2(Stream *stream) {
    CALL;
    return resolve(stream)->alive = false, 0;
}

int cuStreamGetId(Stream *stream, uint64_t *id) {
    CALL;
    return *id = resolve(stream)->id, 0;
}

int cuStreamGetCtx(Stream *stream, Context **context) {
    CALL;
    return *context = resolve(stream)->context, 0;
}

int cuStreamQuery(Stream *stream) {
    CALL;
    forbid_in_capture();
    return is_finished(&resolve(stream)->clock) ? 0 : NOT_READY;
}

int cuStreamSynchronize(Stream *handle) {
    CALL;
    Stream *stream = resolve(handle);
    begin_operation(stream);
    return finish(&stream->clock), 0;
}

int cuCtxSynchronize(void) {
    CALL_IN_CONTEXT;
    forbid_in_capture();
    return finish(&queued[current->gpu]), 0;
}

static Event *live(Event *event) {
    if (event->generation != event->context->generation) fault("a destroyed event was used");
    return event;
}

int cuEventCreate(Event **event, unsigned flags) {
    CALL_IN_CONTEXT;
    *event = calloc(1, sizeof(Event));
    return (*event)->context = current, (*event)->generation = current->generation, 0;
}

int cuEventDestroy_v2(Event *event) {
    CALL;
    return free(live(event)), 0;
}

int cuEventRecord(Event *event, Stream *handle) {
    CALL;
    Stream *stream = resolve(handle);
    if (stream->context != live(event)->context) return INVALID_HANDLE;
    if (stream->capturing) fault("an event went into a capture");
    begin_operation(stream);
    return event->clock = stream->clock, 0;
}

int cuStreamWaitEvent(Stream *handle, Event *event, unsigned flags) {
    CALL;
    Stream *stream = resolve(handle);
    if (stream->capturing) fault("a wait went into a capture");
    counters[STREAM_WAITS]++;
    begin_operation(stream);
    return merge(&stream->clock, &live(event)->clock), 0;
}

int cuEventQuery(Event *event) {
    CALL;
    forbid_in_capture();
    return is_finished(&live(event)->clock) ? 0 : NOT_READY;
}
