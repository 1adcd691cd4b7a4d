// A stand-in for NVIDIA's driver: two H100s whose memory is the host's, and whose launches go to
// a callback. It checks what the real one would, so that the runtime is tested without a GPU.
// Built with -DWITH_CUDA_HEADER, it takes its types from <cuda.h>, which checks the signatures too.

#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <vector>

#ifdef WITH_CUDA_HEADER
#include <cuda.h>
#else
using CUresult = int;
using CUdevice = int;
using CUdeviceptr = unsigned long long;
using cuuint32_t = uint32_t;
using cuuint64_t = uint64_t;
using CUcontext = void*;
using CUevent = void*;
using CUfunction = void*;
using CUstream = void*;
using CUdevice_attribute = int;
using CUfunction_attribute = int;
using CUstreamCaptureMode = int;
using CUtensorMapDataType = int;
using CUtensorMapInterleave = int;
using CUtensorMapSwizzle = int;
using CUtensorMapL2promotion = int;
using CUtensorMapFloatOOBfill = int;
struct CUtensorMap { uint64_t opaque[16]; };
struct CUlaunchAttribute {
  int id;
  union { int programmaticStreamSerializationAllowed; uint64_t pad[8]; } value;
};
struct CUlaunchConfig {
  unsigned gridDimX, gridDimY, gridDimZ, blockDimX, blockDimY, blockDimZ, sharedMemBytes;
  CUstream hStream;
  CUlaunchAttribute* attrs;
  unsigned numAttrs;
};
#endif

namespace {
const CUresult ok = CUresult(0), invalid_value = CUresult(1), no_context = CUresult(201),
               refused_in_capture = CUresult(900);
thread_local std::vector<CUcontext> contexts;
thread_local int capture_mode = 0;
unsigned shared_limit = 48 << 10;
}  // namespace

#define NEED_CONTEXT if (contexts.empty()) return no_context

extern "C" {

// What the tests set and read.
int capturing, allocations, live_allocations, waits, maps_encoded, launches;
int (*on_launch)(void* function, void** arguments, const uint64_t* figures);

CUresult cuInit(unsigned) { return ok; }
CUresult cuGetErrorName(CUresult, const char** name) { return *name = "CUDA_ERROR_FAKE", ok; }
CUresult cuGetErrorString(CUresult, const char** text) { return *text = "refused", ok; }
CUresult cuDeviceGetCount(int* count) { return *count = 2, ok; }
CUresult cuDeviceGet(CUdevice* device, int index) { return *device = index, ok; }
CUresult cuDeviceGetName(char* name, int size, CUdevice) { return strncpy(name, "Fake H100", size), ok; }

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice) {
  const int table[][2] = {{75, 9}, {76, 0}, {16, 114}, {97, 232448}, {81, 233472}, {39, 2048}, {106, 32}};
  for (auto& row : table)
    if (row[0] == attribute) return *value = row[1], ok;
  return invalid_value;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  return *context = CUcontext(0x7000000000ull + device), ok;
}
CUresult cuCtxGetCurrent(CUcontext* context) {
  return *context = contexts.empty() ? nullptr : contexts.back(), ok;
}
CUresult cuCtxSetCurrent(CUcontext context) { return contexts.assign(1, context), ok; }
CUresult cuCtxPushCurrent_v2(CUcontext context) { return contexts.push_back(context), ok; }
CUresult cuCtxPopCurrent_v2(CUcontext* context) {
  NEED_CONTEXT;
  return *context = contexts.back(), contexts.pop_back(), ok;
}
CUresult cuCtxSynchronize() {
  NEED_CONTEXT;
  return capturing ? refused_in_capture : (++waits, ok);
}
CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
  const int previous = capture_mode;
  return capture_mode = *mode, *mode = CUstreamCaptureMode(previous), ok;
}

CUresult cuMemAlloc_v2(CUdeviceptr* address, size_t size) {
  NEED_CONTEXT;
  if (size == 0) return invalid_value;
  if (capturing && capture_mode != 2) return refused_in_capture;
  ++allocations, ++live_allocations;
  return *address = CUdeviceptr(aligned_alloc(256, (size + 255) / 256 * 256)), ok;
}
CUresult cuMemFree_v2(CUdeviceptr address) {
  NEED_CONTEXT;
  return --live_allocations, free((void*)address), ok;
}
CUresult cuMemcpyHtoD_v2(CUdeviceptr to, const void* from, size_t size) {
  NEED_CONTEXT;
  return memcpy((void*)to, from, size), ok;
}
CUresult cuMemcpyDtoH_v2(void* to, CUdeviceptr from, size_t size) {
  NEED_CONTEXT;
  return memcpy(to, (void*)from, size), ok;
}

// An event notes how many launches came before it, and each launch takes a quarter millisecond.
CUresult cuEventCreate(CUevent* event, unsigned) {
  NEED_CONTEXT;
  return *event = CUevent(new int), ok;
}
CUresult cuEventRecord(CUevent event, CUstream) { return *(int*)event = launches, ok; }
CUresult cuEventSynchronize(CUevent) { return ++waits, ok; }
CUresult cuEventElapsedTime_v2(float* milliseconds, CUevent start, CUevent end) {
  return *milliseconds = 0.25f * (*(int*)end - *(int*)start), ok;
}
CUresult cuEventDestroy_v2(CUevent event) { return delete (int*)event, ok; }

CUresult cuFuncSetAttribute(CUfunction, CUfunction_attribute attribute, int value) {
  return attribute == 8 ? (shared_limit = value, ok) : invalid_value;
}

// The words of a map: address, type, rank, swizzle, then extent, stride and box of each dimension.
CUresult cuTensorMapEncodeTiled(CUtensorMap* map, CUtensorMapDataType type, cuuint32_t rank,
                                void* address, const cuuint64_t* shape, const cuuint64_t* strides,
                                const cuuint32_t* box, const cuuint32_t* steps,
                                CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion promotion, CUtensorMapFloatOOBfill fill) {
  NEED_CONTEXT;
  if (uintptr_t(map) % 64 || rank > 4 || interleave || promotion != 2 || fill) return invalid_value;
  *map = {{uintptr_t(address), uint64_t(type), rank, uint64_t(swizzle)}};
  for (unsigned axis = 0; axis < rank; ++axis) {
    if (steps[axis] != 1) return invalid_value;
    const uint64_t words[] = {shape[axis], axis ? strides[axis - 1] : 0, box[axis]};
    memcpy(&map->opaque[4 + 3 * axis], words, sizeof words);
  }
  return ++maps_encoded, ok;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* c, CUfunction function, void** arguments, void** extra) {
  NEED_CONTEXT;
  if (extra || c->sharedMemBytes > shared_limit) return invalid_value;
  const bool dependent = c->numAttrs == 1 && c->attrs[0].id == 6 &&
                         c->attrs[0].value.programmaticStreamSerializationAllowed == 1;
  const uint64_t figures[] = {c->gridDimX, c->gridDimY, c->gridDimZ, c->blockDimX, c->blockDimY,
                              c->blockDimZ, c->sharedMemBytes, uintptr_t(c->hStream), dependent,
                              uintptr_t(contexts.back()) - 0x7000000000ull};
  ++launches;
  return on_launch ? CUresult(on_launch(function, arguments, figures)) : ok;
}

}  // extern "C"
