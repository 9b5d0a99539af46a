/* The calls of the CUDA driver that torch makes directly: contexts, and the pages of expandable segments. */
#include <cuda.h>
#include <cuda_runtime_api.h>

#include "devices.h"

/* All devices share one value, as torch only compares it with null. */
#define CONTEXT ((CUcontext)64)

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned *flags, int *active) {
    *flags = 0;
    *active = has_context(device);
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
    make_context(device);
    *context = CONTEXT;
    return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext *context) {
    int device;
    cudaGetDevice(&device);
    *context = has_context(device) ? CONTEXT : NULL;
    return CUDA_SUCCESS;
}

CUresult cuMemAddressReserve(CUdeviceptr *start, size_t size, size_t alignment, CUdeviceptr wanted,
                             unsigned long long flags) {
    *start = (CUdeviceptr)new_addresses(size);
    return CUDA_SUCCESS;
}

CUresult cuMemCreate(CUmemGenericAllocationHandle *page, size_t size, const CUmemAllocationProp *properties,
                     unsigned long long flags) {
    if (!take_bytes(properties->location.id, size)) return CUDA_ERROR_OUT_OF_MEMORY;
    new_handle(page);
    remember((Allocation){(void *)*page, size, properties->location.id});
    return CUDA_SUCCESS;
}

CUresult cuMemRelease(CUmemGenericAllocationHandle page) {
    Allocation freed = forget((void *)page);
    return_bytes(freed.device, freed.size);
    return CUDA_SUCCESS;
}
