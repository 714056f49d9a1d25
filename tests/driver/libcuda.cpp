// A CUDA driver with no GPU. Memory is the host's, and a stream runs its work only when it is synchronised, so a
// result that is read too early is stale. It refuses and counts the calls that break CUDA's rules.
#include <dlfcn.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <map>
#include <mutex>
#include <string>
#include <vector>

enum { OK, INVALID_VALUE, INVALID_CONTEXT = 201, NOT_SUPPORTED = 801, CAPTURE_UNSUPPORTED = 900, CAPTURE_INVALIDATED };
using Work = std::vector<std::function<void()>>;
struct Stream {
  Work queued, captured;
};
struct Block {
  size_t bytes;
  bool pinned;
};

static std::mutex mutex;
static std::map<std::string, long> counts;
static std::map<const char*, Block> blocks;
static int context;  // its address is the handle
static thread_local int pushed;
static thread_local Stream* capturing;
static thread_local bool spoilt;

static int add(const char* name, long change, int status = OK) {
  std::lock_guard lock(mutex);
  counts[name] += change;
  return status;
}
#define IN_CONTEXT \
  if (!pushed) return add("without a context", 1, INVALID_CONTEXT)
#define OUTSIDE_CAPTURE \
  IN_CONTEXT;           \
  if (capturing) return spoilt = true, add("inside a capture", 1, CAPTURE_UNSUPPORTED)

static bool holds(const char* address, size_t bytes, bool pinned) {
  std::lock_guard lock(mutex);
  auto block = blocks.upper_bound(address);
  if (block-- == blocks.begin()) return false;
  return block->second.pinned == pinned && address + bytes <= block->first + block->second.bytes;
}

static int allocate(char** address, size_t bytes, bool pinned) {
  OUTSIDE_CAPTURE;
  memset(*address = (char*)aligned_alloc(256, (bytes + 255) & ~255), 0xff, bytes);  // NaN until it is written
  add("held", 1);
  std::lock_guard lock(mutex);
  return blocks[*address] = {bytes, pinned}, OK;
}

static int release(char* address) {  // never reused, so that later use is always caught
  OUTSIDE_CAPTURE;
  add("held", -1);
  std::lock_guard lock(mutex);
  return blocks.erase(address) ? OK : INVALID_VALUE;
}

static int enqueue(Stream* stream, std::function<void()> work) {
  IN_CONTEXT;
  return (stream == capturing ? stream->captured : stream->queued).push_back(work), OK;
}

static int copy(char* to, const char* from, size_t bytes, Stream* stream, bool to_host) {
  return enqueue(stream, [=] {
    if (holds(to, bytes, to_host) && holds(from, bytes, !to_host)) memcpy(to, from, bytes);
    else add("out of bounds", 1);
  });
}

extern "C" {
long count(const char* name) { return add(name, 0), counts[name]; }
int unsupported() { return add("unsupported", 1, NOT_SUPPORTED); }

int cuGetProcAddress_v2(const char* name, void** function, int, unsigned long, int*) {
  static void* self = dlopen("libcuda.so.1", RTLD_NOW);
  *function = dlsym(self, (name + std::string("_v2")).c_str());
  if (!*function) *function = dlsym(self, name);
  if (!*function) *function = (void*)unsupported;
  return OK;
}
int cuGetErrorString(int, const char** text) { return *text = "refused by the recording driver", OK; }
int cuInit(unsigned) { return OK; }
int cuDriverGetVersion(int* version) { return *version = 12060, OK; }
int cuDeviceGet(int* device, int) { return *device = 0, OK; }
int cuDeviceGetName(char* name, int bytes, int) { return snprintf(name, bytes, "Recorder"), OK; }
int cuDeviceComputeCapability(int* major, int* minor, int) { return *major = 8, *minor = 7, OK; }
int cuDeviceGetAttribute(int* value, int attribute, int) { return *value = attribute == 75 ? 8 : 7, OK; }

int cuDevicePrimaryCtxRetain(void** handle, int) { return *handle = &context, OK; }
int cuDevicePrimaryCtxRelease_v2(int) { return OK; }
int cuCtxDetach(void*) { return OK; }
int cuCtxPushCurrent_v2(void*) { return pushed++, add("pushed", 1); }
int cuCtxPopCurrent_v2(void** handle) {
  IN_CONTEXT;
  return *handle = &context, pushed--, add("pushed", -1);
}
int cuCtxGetCurrent(void** handle) { return *handle = pushed ? &context : nullptr, OK; }
int cuCtxGetDevice(int* device) {
  IN_CONTEXT;
  return *device = 0, OK;
}

int cuMemAlloc_v2(char** address, size_t bytes) { return allocate(address, bytes, false); }
int cuMemHostAlloc(char** address, size_t bytes, unsigned) { return allocate(address, bytes, true); }
int cuMemFree_v2(char* address) { return release(address); }
int cuMemFreeHost(char* address) { return release(address); }
int cuMemcpyDtoHAsync_v2(char* to, const char* from, size_t bytes, Stream* stream) {
  return copy(to, from, bytes, stream, true);
}
int cuMemcpyHtoDAsync_v2(char* to, const char* from, size_t bytes, Stream* stream) {
  if (holds(from, bytes, true)) return copy(to, from, bytes, stream, false);
  OUTSIDE_CAPTURE;  // pageable memory is staged at once, so a replay would not see it change
  if (!holds(to, bytes, false)) return add("out of bounds", 1, INVALID_VALUE);
  return enqueue(stream, [to, staged = std::string(from, bytes)] { memcpy(to, staged.data(), staged.size()); });
}

int cuStreamCreate(Stream** stream, unsigned) {
  IN_CONTEXT;
  return *stream = new Stream, add("held", 1);
}
int cuStreamDestroy_v2(Stream* stream) {
  IN_CONTEXT;
  return delete stream, add("held", -1);
}
int cuStreamSynchronize(Stream* stream) {
  OUTSIDE_CAPTURE;
  for (auto& work : Work(std::move(stream->queued))) work();
  return OK;
}
int cuLaunchHostFunc(Stream* stream, void (*function)(void*), void* data) {
  return enqueue(stream, [=] { function(data); });
}

int cuModuleLoadData(void** module, const void*) {
  OUTSIDE_CAPTURE;
  return *module = &context, OK;
}
int cuModuleGetFunction(void** function, void* module, const char*) { return *function = module, OK; }
int cuLaunchKernel(void*, int, int, int, int, int, int, int, Stream* stream, void**, void**) {
  return enqueue(stream, [] { add("kernels", 1); });
}

int cuStreamBeginCapture_v2(Stream* stream, int) {
  OUTSIDE_CAPTURE;
  return capturing = stream, spoilt = false, OK;
}
int cuStreamEndCapture(Stream* stream, Work** graph) {
  IN_CONTEXT;
  Work captured = std::move(stream->captured);
  capturing = nullptr;
  return spoilt ? CAPTURE_INVALIDATED : (*graph = new Work(captured), add("held", 1));
}
int cuGraphInstantiateWithFlags(Work** executable, Work* graph, unsigned long) {
  OUTSIDE_CAPTURE;
  return *executable = new Work(*graph), add("held", 1);
}
int cuGraphLaunch(Work* executable, Stream* stream) {
  OUTSIDE_CAPTURE;
  stream->queued.insert(stream->queued.end(), executable->begin(), executable->end());
  return add("replays", 1);
}
int cuGraphDestroy(Work* graph) {
  IN_CONTEXT;
  return delete graph, add("held", -1);
}
int cuGraphExecDestroy(Work* executable) { return cuGraphDestroy(executable); }
}
