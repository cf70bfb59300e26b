#include <dlfcn.h>
#include <string.h>

#include "program.h"

#ifdef LOADED
#define DEFINE(result, name, parameters) result(*name) parameters;
CALLS(DEFINE)
#endif

static struct {
    const char *name;
    void (*run)(void);
} scenarios[64];
static int scenario_count;

void add(const char *name, void (*scenario)(void)) {
    scenarios[scenario_count].name = name;
    scenarios[scenario_count++].run = scenario;
}

Context *enter_gpu(int gpu) {
    Context *context;
    OK(cuDevicePrimaryCtxRetain(&context, gpu));
    OK(cuCtxSetCurrent(context));
    return context;
}

Stream *new_stream(unsigned flags) {
    Stream *stream;
    OK(cuStreamCreate(&stream, flags));
    return stream;
}

void use(Address address, size_t bytes, Stream *stream) {
    OK(cuMemsetD8Async(address, 0, bytes, stream));
}

Address filled(size_t bytes, Stream *stream) {
    Address address;
    OK(cuMemAllocAsync(&address, bytes, stream));
    use(address, bytes, stream);
    return address;
}

void order(Stream *earlier, Stream *later) {
    Event *event;
    OK(cuEventCreate(&event, 0));
    OK(cuEventRecord(event, earlier));
    OK(cuStreamWaitEvent(later, event, 0));
    OK(cuEventDestroy_v2(event));
}

typedef struct {
    pthread_t thread;
    void (*work)(int);
    int number;
} Job;

static void *run_job(void *job) {
    enter_gpu(0);
    ((Job *)job)->work(((Job *)job)->number);
    return NULL;
}

void in_threads(int count, void (*work)(int)) {
    Job jobs[count];
    for (int i = 0; i < count; i++) {
        jobs[i] = (Job){.work = work, .number = i};
        OK(pthread_create(&jobs[i].thread, NULL, run_job, &jobs[i]));
    }
    for (int i = 0; i < count; i++) OK(pthread_join(jobs[i].thread, NULL));
}

int main(int count, char **arguments) {
    alarm(240);
#ifdef LOADED
    void *driver = dlopen("libcuda.so", RTLD_LAZY);
    CHECK(driver);
#define FIND(result, name, parameters) CHECK((name = dlsym(driver, #name)) && !dlerror());
    CALLS(FIND)
#endif
    OK(cuInit(0));
    enter_gpu(0);
    for (int i = 0; i < scenario_count; i++)
        if (!strcmp(scenarios[i].name, arguments[1])) return scenarios[i].run(), 0;
    CHECK(!"there is such a scenario");
}
