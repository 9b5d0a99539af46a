/* Book-keeping: how much of each device is taken, and by which allocations. */
#include "devices.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

#define CONTEXT_BYTES (500 * MIB)
#define H100_MIB 81559
/* Linux puts nothing of its own in this range. */
#define FIRST_ADDRESS 0x100000000000
#define LAST_ADDRESS 0x400000000000
/* The table is static, since one on the heap would grow like a leak on the host. */
#define MOST_ALLOCATIONS 65536

/* Backward allocates from a thread of its own. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static atomic_size_t ours[MOST_DEVICES], others[MOST_DEVICES];
static atomic_bool contexts[MOST_DEVICES];
static Allocation allocations[MOST_ALLOCATIONS];
static int allocation_count;

static long setting(const char *name, long fallback) {
    const char *text = getenv(name);
    return text ? atol(text) : fallback;
}

int device_count(void) {
    long count = setting("SIMULATED_GPU_COUNT", 1);
    return count < MOST_DEVICES ? count : MOST_DEVICES;
}

size_t device_capacity(void) { return setting("SIMULATED_GPU_MIB", H100_MIB) * MIB; }

size_t bytes_of_this_process(int device) { return ours[device]; }

size_t bytes_of_other_processes(int device) { return others[device]; }

/* Tests call this to put another job on a device. */
void set_bytes_of_other_processes(int device, size_t size) { others[device] = size; }

size_t free_bytes(int device) {
    size_t used = ours[device] + others[device];
    return used < device_capacity() ? device_capacity() - used : 0;
}

bool has_context(int device) { return contexts[device]; }

void make_context(int device) {
    if (!atomic_exchange(&contexts[device], true)) ours[device] += CONTEXT_BYTES;
}

bool take_bytes(int device, size_t size) {
    make_context(device);
    pthread_mutex_lock(&lock);
    bool fits = size <= free_bytes(device);
    if (fits) ours[device] += size;
    pthread_mutex_unlock(&lock);
    return fits;
}

void return_bytes(int device, size_t size) { ours[device] -= size; }

void *new_addresses(size_t size) {
    static atomic_uintptr_t next = FIRST_ADDRESS;
    /* The gap keeps two allocations from looking like one. */
    return (void *)atomic_fetch_add(&next, size + 2 * MIB);
}

bool is_device_address(const void *pointer) {
    return (uintptr_t)pointer >= FIRST_ADDRESS && (uintptr_t)pointer < LAST_ADDRESS;
}

void remember(Allocation allocation) {
    pthread_mutex_lock(&lock);
    if (allocation_count == MOST_ALLOCATIONS) {
        fputs("The simulated GPU has too many live allocations.\n", stderr);
        abort();
    }
    allocations[allocation_count++] = allocation;
    pthread_mutex_unlock(&lock);
}

Allocation forget(void *start) {
    Allocation found = {0};
    pthread_mutex_lock(&lock);
    for (int at = allocation_count - 1; at >= 0; at--) {
        if (allocations[at].start == start) {
            found = allocations[at];
            allocations[at] = allocations[--allocation_count];
            break;
        }
    }
    pthread_mutex_unlock(&lock);
    return found;
}

bool is_pinned(const void *pointer) {
    bool found = false;
    pthread_mutex_lock(&lock);
    for (int at = 0; at < allocation_count && !found; at++) {
        const Allocation *each = &allocations[at];
        found = each->device == HOST && (uintptr_t)pointer - (uintptr_t)each->start < each->size;
    }
    pthread_mutex_unlock(&lock);
    return found;
}

int new_handle(void *handle) {
    /* CUDA gives the smallest values a meaning, such as the default stream. */
    static atomic_uintptr_t next = 64;
    *(void **)handle = (void *)atomic_fetch_add(&next, 64);
    return 0;
}
