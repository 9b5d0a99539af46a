/* The calls of the CUDA runtime whose answers torch depends on. All others succeed and do nothing. */
#define _GNU_SOURCE
#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include <stdatomic.h>
#include <string.h>
#include <sys/mman.h>

#include "contents.h"
#include "devices.h"

#define PAGE_BYTES (2 * MIB)
#define CUDA_VERSION 13000
#define COMPUTE_CAPABILITY 9
#define MULTIPROCESSORS 132

static _Thread_local int current;
static _Thread_local cudaError_t last_error;

/* Devices */

cudaError_t cudaGetDeviceCount(int *count) {
    *count = device_count();
    return cudaSuccess;
}

cudaError_t cudaGetDevice(int *device) {
    *device = current;
    return cudaSuccess;
}

/* As from CUDA 12, choosing a device puts a context on it. */
cudaError_t cudaSetDevice(int device) {
    if (device < 0 || device >= device_count()) return last_error = cudaErrorInvalidDevice;
    make_context(current = device);
    return cudaSuccess;
}

cudaError_t cudaDriverGetVersion(int *version) {
    *version = CUDA_VERSION;
    return cudaSuccess;
}

cudaError_t cudaRuntimeGetVersion(int *version) { return cudaDriverGetVersion(version); }

/* The figures are those of an H100. Torch divides by them when it plans a kernel. */
cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *properties, int device) {
    *properties = (struct cudaDeviceProp){
        .name = "Simulated GPU",
        .totalGlobalMem = device_capacity(),
        .major = COMPUTE_CAPABILITY,
        .multiProcessorCount = MULTIPROCESSORS,
        .warpSize = 32,
        .maxThreadsPerBlock = 1024,
        .maxThreadsPerMultiProcessor = 2048,
        .maxBlocksPerMultiProcessor = 32,
        .sharedMemPerBlock = 49152,
        .sharedMemPerBlockOptin = 232448,
        .sharedMemPerMultiprocessor = 233472,
        .regsPerBlock = 65536,
        .regsPerMultiprocessor = 65536,
        .l2CacheSize = 50 * MIB,
        .unifiedAddressing = 1,
        .maxThreadsDim = {1024, 1024, 64},
        .maxGridSize = {2147483647, 65535, 65535},
    };
    memset(properties->uuid.bytes, UUID_BYTE, sizeof properties->uuid.bytes);
    properties->uuid.bytes[15] = device;
    return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int *value, enum cudaDeviceAttr attribute, int device) {
    switch (attribute) {
        case cudaDevAttrComputeCapabilityMajor: *value = COMPUTE_CAPABILITY; break;
        case cudaDevAttrComputeCapabilityMinor: *value = 0; break;
        case cudaDevAttrMultiProcessorCount: *value = MULTIPROCESSORS; break;
        default: *value = 1024; /* The rest are limits, for which any roomy value does. */
    }
    return cudaSuccess;
}

cudaError_t cudaDeviceCanAccessPeer(int *can, int device, int peer) {
    *can = 0;
    return cudaSuccess;
}

/* Errors */

cudaError_t cudaPeekAtLastError(void) { return last_error; }

cudaError_t cudaGetLastError(void) {
    cudaError_t error = last_error;
    last_error = cudaSuccess;
    return error;
}

const char *cudaGetErrorString(cudaError_t error) {
    return error == cudaErrorMemoryAllocation ? "out of memory" : "an error of the simulated GPU";
}

const char *cudaGetErrorName(cudaError_t error) {
    return error == cudaErrorMemoryAllocation ? "cudaErrorMemoryAllocation" : "cudaErrorUnknown";
}

/* Memory */

cudaError_t cudaMalloc(void **pointer, size_t size) {
    size = (size + PAGE_BYTES - 1) / PAGE_BYTES * PAGE_BYTES;
    if (!take_bytes(current, size)) return last_error = cudaErrorMemoryAllocation;
    *pointer = new_addresses(size);
    remember((Allocation){*pointer, size, current});
    return cudaSuccess;
}

cudaError_t cudaFree(void *pointer) {
    make_context(current); /* Torch frees a null pointer for this effect. */
    Allocation freed = forget(pointer);
    return_bytes(freed.device, freed.size);
    return cudaSuccess;
}

cudaError_t cudaMemGetInfo(size_t *free, size_t *total) {
    make_context(current);
    *free = free_bytes(current);
    *total = device_capacity();
    return cudaSuccess;
}

/* Pinned memory is real. Like the driver's, it is shared, resident and outside the C heap. */
cudaError_t cudaHostAlloc(void **pointer, size_t size, unsigned flags) {
    *pointer = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS | MAP_POPULATE, -1, 0);
    if (*pointer == MAP_FAILED) return last_error = cudaErrorMemoryAllocation;
    remember((Allocation){*pointer, size, HOST});
    return cudaSuccess;
}

cudaError_t cudaFreeHost(void *pointer) {
    Allocation freed = forget(pointer);
    if (freed.size) munmap(pointer, freed.size);
    return cudaSuccess;
}

cudaError_t cudaMemcpy(void *to, const void *from, size_t size, enum cudaMemcpyKind kind) {
    copy_bytes(to, from, size);
    return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t size, enum cudaMemcpyKind kind, cudaStream_t stream) {
    return cudaMemcpy(to, from, size, kind);
}

cudaError_t cudaMemsetAsync(void *start, int value, size_t size, cudaStream_t stream) {
    forget_contents();
    return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(struct cudaPointerAttributes *attributes, const void *pointer) {
    *attributes = (struct cudaPointerAttributes){.type = cudaMemoryTypeUnregistered, .device = current};
    if (is_device_address(pointer)) attributes->type = cudaMemoryTypeDevice;
    else if (is_pinned(pointer)) attributes->type = cudaMemoryTypeHost;
    return cudaSuccess;
}

/* Tests give these two to torch as a pluggable allocator. */
void *pluggable_malloc(size_t size, int device, cudaStream_t stream) {
    void *pointer = NULL;
    cudaMalloc(&pointer, size);
    return pointer;
}

void pluggable_free(void *pointer, size_t size, int device, cudaStream_t stream) { cudaFree(pointer); }

/* Streams and events. Work is done as soon as it is queued. */

cudaError_t cudaDeviceGetStreamPriorityRange(int *least, int *greatest) {
    *least = 0;
    *greatest = -5;
    return cudaSuccess;
}

cudaError_t cudaStreamCreate(cudaStream_t *stream) { return new_handle(stream); }

cudaError_t cudaStreamCreateWithPriority(cudaStream_t *stream, unsigned flags, int rank) { return new_handle(stream); }

cudaError_t cudaEventCreate(cudaEvent_t *event) { return new_handle(event); }

cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned flags) { return new_handle(event); }

static atomic_long waits;

/* Tests call this to prove that nothing waited for a device. */
long synchronisations(void) { return waits; }

cudaError_t cudaDeviceSynchronize(void) {
    waits++;
    return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) { return cudaDeviceSynchronize(); }

cudaError_t cudaEventSynchronize(cudaEvent_t event) { return cudaDeviceSynchronize(); }

/* Graphs. A capture records nothing, but torch's allocator sees it and fills a private pool. */

static _Atomic cudaStream_t capturing_stream;
static atomic_ullong capture_id;

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, enum cudaStreamCaptureMode mode) {
    capturing_stream = stream;
    capture_id++;
    return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t *graph) {
    capturing_stream = NULL;
    return new_handle(graph);
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, enum cudaStreamCaptureStatus *status) {
    *status = stream && stream == capturing_stream ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
    return cudaSuccess;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, enum cudaStreamCaptureStatus *status, unsigned long long *id,
                                     cudaGraph_t *graph, const cudaGraphNode_t **dependencies,
                                     const cudaGraphEdgeData **edges, size_t *dependency_count) {
    if (id) *id = capture_id;
    if (dependency_count) *dependency_count = 0;
    return cudaStreamIsCapturing(stream, status);
}

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t *nodes, size_t *count) {
    *count = 1; /* Torch warns of an empty graph. */
    return cudaSuccess;
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t *executable, cudaGraph_t graph, unsigned long long flags) {
    return new_handle(executable);
}

/* Kernels. They are planned and launched, and never run. */

void **__cudaRegisterFatBinary(void *binary) {
    static void *module[4];
    return module;
}

cudaError_t cudaLaunchKernel(const void *kernel, dim3 grid, dim3 block, void **arguments, size_t shared,
                             cudaStream_t stream) {
    forget_contents();
    return cudaSuccess;
}

/* From CUDA 13, the compiler turns a launch in angle brackets into this call. */
cudaError_t __cudaLaunchKernel(void) {
    forget_contents();
    return cudaSuccess;
}

cudaError_t cudaFuncGetAttributes(struct cudaFuncAttributes *attributes, const void *kernel) {
    *attributes = (struct cudaFuncAttributes){
        .maxThreadsPerBlock = 1024,
        .numRegs = 32,
        .ptxVersion = 10 * COMPUTE_CAPABILITY,
        .binaryVersion = 10 * COMPUTE_CAPABILITY,
    };
    return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessor(int *blocks, const void *kernel, int threads, size_t shared) {
    *blocks = 4;
    return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *blocks, const void *kernel, int threads,
                                                                   size_t shared, unsigned flags) {
    return cudaOccupancyMaxActiveBlocksPerMultiprocessor(blocks, kernel, threads, shared);
}

/* Torch asks the runtime for the driver's functions by name. Those that do something are in driver.c. */

static int succeed(void) { return 0; }

cudaError_t cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned version,
                                             unsigned long long flags, enum cudaDriverEntryPointQueryResult *result) {
    void *found = dlsym(dlopen("libsimulated_gpu.so", RTLD_NOW | RTLD_NOLOAD), name);
    *function = found ? found : (void *)succeed;
    if (result) *result = cudaDriverEntryPointSuccess;
    return cudaSuccess;
}
