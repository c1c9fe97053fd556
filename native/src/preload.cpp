// For LD_PRELOAD: sends cudaMalloc, from any thread and any library, to pausable memory.

#include <dlfcn.h>

#include "tensoryard.h"

namespace {

// The runtime's cudaError_t values. Its headers are not needed for three functions.
constexpr int kSuccess = 0;
constexpr int kOutOfMemory = 2;
constexpr int kNoRuntime = 3;

template <typename... Arguments>
int call_runtime(const char* name, Arguments... arguments) {
  void* function = dlsym(RTLD_NEXT, name);
  // RTLD_NEXT misses a runtime that a Python extension loaded privately.
  const char* const runtimes[] = {"libcudart.so.13", "libcudart.so.12"};
  for (const char* runtime : runtimes) {
    if (function != nullptr) break;
    if (void* library = dlopen(runtime, RTLD_NOW | RTLD_NOLOAD)) function = dlsym(library, name);
  }
  return function ? reinterpret_cast<int (*)(Arguments...)>(function)(arguments...) : kNoRuntime;
}

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

int cudaMalloc(void** address, size_t size) {
  int device = 0;
  if (int status = call_runtime("cudaGetDevice", &device)) return status;
  const char* tag = ty_preload_tag(device);
  if (tag == nullptr || size == 0) return call_runtime("cudaMalloc", address, size);
  ty_status status = ty_allocate(tag, device, size, address);
  // What runs during a pause, such as a handler that saves, still gets its small buffers.
  if (status == TY_TAG_PAUSED) return call_runtime("cudaMalloc", address, size);
  return status == TY_OK ? kSuccess : kOutOfMemory;
}

int cudaFree(void* address) {
  return ty_free(address) == TY_INVALID ? call_runtime("cudaFree", address) : kSuccess;
}

// Lets the Python library see that the hook is in place.
int ty_preloaded(void) { return 1; }
}
#pragma GCC visibility pop
