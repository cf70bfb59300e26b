// Stands in for CUDA's driver and runtime, so that PyTorch can drive the plug-in with no GPU.
//
// It has two GPUs, whose memory is the host's. Copies are real, and graphs replay them; kernels do
// nothing. All work finishes at once, so it shows what is called and where blocks lie, and no race.
// A call that would ruin a capture does so here too. Build it as libcuda.so.1, and preload it.
#include <driver_types.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <map>
#include <mutex>
#include <set>
#include <vector>

namespace {

constexpr size_t kCapacity = size_t{8} << 30;
constexpr int kGpus = 2;

using Graph = std::vector<std::function<void()>>;
struct Capture {
  unsigned long long id;
  int gpu;
  Graph* graph;
  bool ruined = false;
};
struct Stream {
  int gpu;
  Capture* capture = nullptr;
};
struct Event {
  unsigned long long capture = 0;
};
struct Page {
  int gpu;
  size_t bytes;
  off_t offset;
};

std::recursive_mutex mutex;
// Never destroyed, since PyTorch makes calls while the process ends.
auto& captures = *new std::map<unsigned long long, Capture>;
auto& streams = *new std::set<Stream*>;
std::atomic<size_t> used[kGpus];
const int memory = memfd_create("gpu", MFD_CLOEXEC);
thread_local int current = 0;
thread_local int capture_mode = cudaStreamCaptureModeGlobal;

template <typename Place, typename Value>
int give(Place* place, Value value) {
  if (place) *place = (Place)value;
  return cudaSuccess;
}

// The first three handles are the default streams.
bool is_made(Stream* stream) { return reinterpret_cast<size_t>(stream) > 2; }
Capture* capture_of(Stream* stream) { return is_made(stream) ? stream->capture : nullptr; }

int ruin_captures(const char* call, int gpu) {
  std::lock_guard lock(mutex);
  int status = cudaSuccess;
  for (auto& [id, capture] : captures) {
    if (capture.gpu != gpu) continue;
    fprintf(stderr, "%s ruined a capture\n", call);
    capture.ruined = true;
    status = cudaErrorStreamCaptureUnsupported;
  }
  return status;
}

int queue(Stream* stream, std::function<void()> work) {
  std::lock_guard lock(mutex);
  capture_of(stream) ? stream->capture->graph->push_back(work) : work();
  return cudaSuccess;
}

int copy(void* to, const void* from, size_t bytes, Stream* stream) {
  return queue(stream, [=] { memmove(to, from, bytes); });
}

int capture_info(Stream* stream, int* status, unsigned long long* id, Graph** graph) {
  std::lock_guard lock(mutex);
  Capture* capture = capture_of(stream);
  if (!capture) return give(status, cudaStreamCaptureStatusNone);
  give(id, capture->id);
  give(graph, capture->graph);
  return give(status,
              capture->ruined ? cudaStreamCaptureStatusInvalidated : cudaStreamCaptureStatusActive);
}

int exchange_mode(int* mode) { return std::swap(*mode, capture_mode), cudaSuccess; }
int record(Event* event, Stream* stream) {
  return give(&event->capture, capture_of(stream) ? stream->capture->id : 0);
}
int memory_info(size_t* free, size_t* total) {
  return give(free, kCapacity - used[current]), give(total, kCapacity);
}
int make_stream(Stream** stream) {
  std::lock_guard lock(mutex);
  return give(stream, *streams.insert(new Stream{current}).first);
}
int allocate(void** block, size_t bytes) {
  return posix_memalign(block, 512, bytes) == 0 ? cudaSuccess : cudaErrorMemoryAllocation;
}
int map(void* address, size_t bytes, int access, int flags, int file, off_t offset) {
  bool failed = mmap(address, bytes, access, flags | MAP_FIXED, file, offset) == MAP_FAILED;
  return failed ? cudaErrorInvalidValue : cudaSuccess;
}
constexpr int kVacant = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;

}  // namespace

#define DOES_NOTHING(name) \
  int name() { return cudaSuccess; }

extern "C" {

// ---- The driver. A context is its GPU's number plus one. ----

DOES_NOTHING(cuInit)
DOES_NOTHING(cuCtxSynchronize)
DOES_NOTHING(cuDeviceGetMemPool)
DOES_NOTHING(cuDevicePrimaryCtxRelease_v2)
DOES_NOTHING(cuEventDestroy_v2)
DOES_NOTHING(cuEventElapsedTime_v2)
DOES_NOTHING(cuMemSetAccess)
DOES_NOTHING(cuStreamDestroy_v2)
DOES_NOTHING(cuStreamWaitValue32_v2)
int cuDriverGetVersion(int* version) { return give(version, 13020); }
int cuGetErrorString(int, const char** text) { return give(text, "the stand-in refused a call"); }
int cuDeviceGetCount(int* count) { return give(count, kGpus); }
int cuDeviceGet(int* device, int gpu) { return give(device, gpu); }
int cuDeviceGetAttribute(int* value, int attribute) {
  return give(value, attribute != cudaDevAttrMemoryPoolsSupported);
}
int cuDeviceGetName(char* name, int bytes) { return snprintf(name, bytes, "stand-in"), 0; }
int cuDeviceGetPCIBusId(char* id, int bytes) { return snprintf(id, bytes, "0:0:0.0"), 0; }
int cuDeviceTotalMem_v2(size_t* bytes) { return give(bytes, kCapacity); }
int cuDeviceGetGraphMemAttribute(int, int, size_t* value) { return give(value, 0); }
int cuMemPoolGetAttribute(void*, int, size_t* value) { return give(value, 0); }
int cuDevicePrimaryCtxGetState(int, unsigned*, int* active) { return give(active, 1); }
int cuDevicePrimaryCtxRetain(size_t* context, int gpu) { return give(context, gpu + 1); }
int cuCtxGetCurrent(size_t* context) { return give(context, current + 1); }
int cuCtxSetCurrent(size_t context) { return give(&current, context - 1); }
int cuCtxRecordEvent(size_t context) { return ruin_captures(__func__, context - 1); }
int cuThreadExchangeStreamCaptureMode(int* mode) { return exchange_mode(mode); }
int cuStreamCreate(Stream** stream) { return make_stream(stream); }
int cuStreamGetCtx(Stream* stream, size_t* context) {
  return give(context, (is_made(stream) ? stream->gpu : current) + 1);
}
int cuStreamIsCapturing(Stream* stream, int* status) {
  return capture_info(stream, status, nullptr, nullptr);
}
int cuStreamGetCaptureInfo_v3(Stream* stream, int* status, unsigned long long* id, Graph** graph) {
  return capture_info(stream, status, id, graph);
}
int cuEventCreate(Event** event) { return give(event, new Event); }
int cuEventRecord(Event* event, Stream* stream) { return record(event, stream); }
// CUDA allows these two to a thread in relaxed mode. The plug-in is not to count on that.
int cuEventQuery() { return ruin_captures(__func__, current); }
int cuMemUnmap(void* address, size_t bytes) {
  ruin_captures(__func__, current);
  return map(address, bytes, PROT_NONE, kVacant, -1, 0);
}
int cuMemGetInfo_v2(size_t* free, size_t* total) { return memory_info(free, total); }
int cuMemGetAllocationGranularity(size_t* bytes) { return give(bytes, 2 << 20); }
int cuMemAddressReserve(size_t* address, size_t bytes, size_t alignment) {
  auto start =
      reinterpret_cast<size_t>(mmap(nullptr, bytes + alignment, PROT_NONE, kVacant, -1, 0));
  return give(address, (start + alignment - 1) / alignment * alignment);
}
int cuMemCreate(Page** page, size_t bytes) {
  static off_t end = 0;
  std::lock_guard lock(mutex);
  if (used[current] + bytes > kCapacity || ftruncate(memory, end + bytes) != 0) {
    return cudaErrorMemoryAllocation;
  }
  used[current] += bytes;
  end += bytes;
  return give(page, new Page{current, bytes, end - static_cast<off_t>(bytes)});
}
int cuMemRelease(Page* page) {
  used[page->gpu] -= page->bytes;
  fallocate(memory, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, page->offset, page->bytes);
  return delete page, cudaSuccess;
}
int cuMemMap(void* address, size_t bytes, size_t, Page* page) {
  return map(address, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, memory, page->offset);
}

// ---- The runtime ----

DOES_NOTHING(__cudaLaunchKernel)
DOES_NOTHING(cudaDeviceEnablePeerAccess)
DOES_NOTHING(cudaEventDestroy)
DOES_NOTHING(cudaEventQuery)
DOES_NOTHING(cudaEventSynchronize)
DOES_NOTHING(cudaGetLastError)
DOES_NOTHING(cudaGraphDestroy)
DOES_NOTHING(cudaGraphExecDestroy)
DOES_NOTHING(cudaLaunchKernel)
DOES_NOTHING(cudaLaunchKernelExC)
DOES_NOTHING(cudaPeekAtLastError)
DOES_NOTHING(cudaStreamQuery)
DOES_NOTHING(cudaStreamSynchronize)
DOES_NOTHING(__cudaPushCallConfiguration)
DOES_NOTHING(__cudaPopCallConfiguration)
int __cudaGetKernel(const void** kernel, const void* function) { return give(kernel, function); }
int cudaDriverGetVersion(int* version) { return cuDriverGetVersion(version); }
int cudaGetDeviceCount(int* count) { return give(count, kGpus); }
int cudaGetDevice(int* gpu) { return give(gpu, current); }
int cudaSetDevice(int gpu) { return give(&current, gpu); }
int cudaDeviceCanAccessPeer(int* can) { return give(can, 1); }
int cudaDeviceSynchronize() { return ruin_captures(__func__, current); }
int cudaDeviceGetStreamPriorityRange(int* least, int* most) {
  return give(least, 0), give(most, -3);
}
int cudaGetDeviceProperties(cudaDeviceProp* properties) {
  *properties = {};
  strcpy(properties->name, "stand-in");
  properties->totalGlobalMem = kCapacity;
  properties->major = 9;
  properties->warpSize = properties->multiProcessorCount = 32;
  properties->maxThreadsPerBlock = properties->maxThreadsPerMultiProcessor = 1024;
  for (int& most : properties->maxGridSize) most = 65535;
  return cudaSuccess;
}
int cudaMemGetInfo(size_t* free, size_t* total) { return memory_info(free, total); }
int cudaMalloc(void** block, size_t bytes) { return allocate(block, bytes); }
int cudaHostAlloc(void** block, size_t bytes) { return allocate(block, bytes); }
int cudaFree(void* block) { return free(block), cudaSuccess; }
int cudaFreeHost(void* block) { return free(block), cudaSuccess; }
int cudaMemcpyAsync(void* to, const void* from, size_t bytes, int, Stream* stream) {
  return copy(to, from, bytes, stream);
}
int cudaMemcpyPeerAsync(void* to, int, const void* from, int, size_t bytes, Stream* stream) {
  return copy(to, from, bytes, stream);
}
int cudaMemsetAsync(void* to, int value, size_t bytes, Stream* stream) {
  return queue(stream, [=] { memset(to, value, bytes); });
}
int cudaThreadExchangeStreamCaptureMode(int* mode) { return exchange_mode(mode); }
int cudaStreamCreateWithPriority(Stream** stream) { return make_stream(stream); }
int cudaEventCreateWithFlags(Event** event) { return give(event, new Event); }
int cudaEventRecord(Event* event, Stream* stream) { return record(event, stream); }
int cudaEventRecordWithFlags(Event* event, Stream* stream) { return record(event, stream); }
int cudaStreamWaitEvent(Stream* stream, Event* event) {
  std::lock_guard lock(mutex);
  auto open = captures.find(event->capture);
  return open == captures.end() ? cudaSuccess : give(&stream->capture, &open->second);
}
int cudaStreamIsCapturing(Stream* stream, int* status) {
  return capture_info(stream, status, nullptr, nullptr);
}
int cudaStreamGetCaptureInfo(Stream* stream, int* status, unsigned long long* id, Graph** graph) {
  return capture_info(stream, status, id, graph);
}
int cudaStreamBeginCapture(Stream* stream) {
  static unsigned long long id = 0;
  std::lock_guard lock(mutex);
  ++id;
  return give(&stream->capture, &(captures[id] = {id, stream->gpu, new Graph}));
}
int cudaStreamEndCapture(Stream* stream, Graph** graph) {
  std::lock_guard lock(mutex);
  const Capture capture = *stream->capture;
  for (Stream* joined : streams) {
    if (joined->capture && joined->capture->id == capture.id) joined->capture = nullptr;
  }
  captures.erase(capture.id);
  return capture.ruined ? cudaErrorStreamCaptureInvalidated : give(graph, capture.graph);
}
int cudaGraphGetNodes(Graph* graph, void*, size_t* count) { return give(count, graph->size()); }
int cudaGraphInstantiateWithFlags(Graph** instance, Graph* graph) { return give(instance, graph); }
int cudaGraphLaunch(Graph* graph, Stream* stream) {
  for (const auto& work : *graph) queue(stream, work);
  return cudaSuccess;
}
}
