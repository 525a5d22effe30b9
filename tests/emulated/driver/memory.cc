// Device memory and pinned memory are host memory, with a table of what is allocated.
#include <sys/mman.h>

#include <algorithm>
#include <cstring>
#include <map>

#include "device.h"

namespace {
// Fresh memory is not zero on a card. Filling all of a large cache would only make it resident.
constexpr size_t SOILED_BYTES = 4 << 20;
constexpr int SOIL = 0xA5;
auto &mutex = *new std::mutex;
auto &by_end = *new std::map<uint64_t, Allocation>;

cudaError_t allocate(const char *call, void **out, size_t bytes, bool is_pinned) {
  count_call(call);
  if (breaks_a_capture()) return cudaErrorStreamCaptureUnsupported;
  bytes = std::max<size_t>(bytes, 1);
  *out = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (*out == MAP_FAILED) return cudaErrorMemoryAllocation;
  memset(*out, SOIL, std::min(bytes, SOILED_BYTES));
  auto begin = reinterpret_cast<uint64_t>(*out);
  std::lock_guard lock(mutex);
  by_end[begin + bytes] = {begin, begin + bytes, is_pinned};
  return cudaSuccess;
}

// The addresses are never given out again, so a kernel that still uses them is caught.
cudaError_t release(const char *call, void *address) {
  if (!address) return cudaSuccess;
  count_wait(call);
  finish_all_streams();
  Allocation freed = allocation_at(address);
  madvise(address, freed.end - freed.begin, MADV_DONTNEED);
  std::lock_guard lock(mutex);
  return by_end.erase(freed.end) ? cudaSuccess : cudaErrorInvalidValue;
}

bool is_pageable(const void *address) { return !allocation_at(address).end; }
}  // namespace

Allocation allocation_at(const void *address) {
  auto at = reinterpret_cast<uint64_t>(address);
  std::lock_guard lock(mutex);
  auto found = by_end.upper_bound(at);
  return found != by_end.end() && found->second.holds(at, 1) ? found->second : Allocation{};
}

cudaError_t cudaMalloc(void **out, size_t bytes) { return allocate(__func__, out, bytes, false); }
cudaError_t cudaFree(void *address) { return release(__func__, address); }
cudaError_t cudaFreeHost(void *address) { return release(__func__, address); }

cudaError_t cudaHostAlloc(void **out, size_t bytes, unsigned) {
  return allocate(__func__, out, bytes, true);
}

cudaError_t cudaHostGetDevicePointer(void **out, void *address, unsigned) {
  *out = address;
  return is_pageable(address) ? cudaErrorInvalidValue : cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes *out, const void *address) {
  Allocation found = allocation_at(address);
  *out = {};
  if (found.end) out->type = found.is_pinned ? cudaMemoryTypeHost : cudaMemoryTypeDevice;
  return cudaSuccess;
}

// Triton's launcher asks this of every tensor, for its address on the device.
CUresult cuPointerGetAttribute(void *out, CUpointer_attribute, CUdeviceptr address) {
  *static_cast<CUdeviceptr *>(out) = address;
  bool is_known = is_dry() || !is_pageable(reinterpret_cast<void *>(address));
  return is_known ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t bytes, cudaMemcpyKind,
                            cudaStream_t stream) {
  count_call(__func__);
  if (is_pageable(from)) {  // the driver stages it, and returns
    std::string staged(static_cast<const char *>(from), bytes);
    enqueue(stream, [=] { memcpy(to, staged.data(), bytes); });
  } else {
    enqueue(stream, [=] { memmove(to, from, bytes); });
  }
  if (is_pageable(to)) {
    count_wait("cudaMemcpyToPageable");
    finish(stream);
  }
  return cudaSuccess;
}

cudaError_t cudaMemsetAsync(void *to, int value, size_t bytes, cudaStream_t stream) {
  count_call(__func__);
  enqueue(stream, [=] { memset(to, value, bytes); });
  return cudaSuccess;
}
