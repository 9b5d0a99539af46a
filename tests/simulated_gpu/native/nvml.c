/* The memory queries of NVML, as nvidia-ml-py and torch make them. The structures follow nvml.h. */
#include <stdint.h>
#include <stdio.h>
#include <unistd.h>

#include "devices.h"

enum { SUCCESS = 0, INVALID_ARGUMENT = 2, NOT_FOUND = 6, INSUFFICIENT_SIZE = 7 };

/* A device's index plus one, so that none is null. */
typedef uintptr_t Handle;
typedef struct {
    unsigned long long total, free, used;
} Memory;
typedef struct {
    unsigned version;
    unsigned long long total, reserved, free, used;
} MemoryV2;
typedef struct {
    unsigned pid;
    unsigned long long used;
    unsigned gpu_instance, compute_instance;
} Process;

int nvmlDeviceGetCount_v2(unsigned *count) {
    *count = device_count();
    return SUCCESS;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, Handle *handle) {
    if (index >= (unsigned)device_count()) return INVALID_ARGUMENT;
    *handle = index + 1;
    return SUCCESS;
}

int nvmlDeviceGetHandleByUUID(const char *uuid, Handle *handle) {
    unsigned index;
    if (sscanf(uuid, "GPU-11111111-1111-1111-1111-1111111111%2x", &index) != 1) return NOT_FOUND;
    return nvmlDeviceGetHandleByIndex_v2(index, handle);
}

int nvmlDeviceGetName(Handle handle, char *name, unsigned length) {
    snprintf(name, length, "Simulated GPU");
    return SUCCESS;
}

int nvmlDeviceGetMemoryInfo(Handle handle, Memory *memory) {
    size_t free = free_bytes(handle - 1);
    *memory = (Memory){.total = device_capacity(), .free = free, .used = device_capacity() - free};
    return SUCCESS;
}

int nvmlDeviceGetMemoryInfo_v2(Handle handle, MemoryV2 *memory) {
    Memory old;
    nvmlDeviceGetMemoryInfo(handle, &old);
    *memory = (MemoryV2){.version = memory->version, .total = old.total, .free = old.free, .used = old.used};
    return SUCCESS;
}

/* The list has one entry for all other jobs, and then this process. */
int nvmlDeviceGetComputeRunningProcesses_v3(Handle handle, unsigned *count, Process *processes) {
    bool fits = processes && *count >= 2;
    *count = 2;
    if (!fits) return INSUFFICIENT_SIZE;
    processes[0] = (Process){.pid = getpid() + 1, .used = bytes_of_other_processes(handle - 1)};
    processes[1] = (Process){.pid = getpid(), .used = bytes_of_this_process(handle - 1)};
    return SUCCESS;
}
