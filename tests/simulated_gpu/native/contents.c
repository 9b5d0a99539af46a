/* A device remembers the last few small copies to it until a kernel is launched. All else reads as zeros.
   That is enough for DistributedDataParallel, which sends parameter shapes through the device and checks them. */
#include "contents.h"

#include <pthread.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include "devices.h"

#define MOST_COPIES 16
#define MOST_BYTES 16384

typedef struct {
    uintptr_t start;
    size_t size;
    char bytes[MOST_BYTES];
} Copy;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static Copy ring[MOST_COPIES];
static size_t copies_made;

static void read_device(char *to, uintptr_t start, size_t size) {
    memset(to, 0, size);
    /* The oldest comes first, so that a later copy overwrites it. */
    for (size_t at = copies_made > MOST_COPIES ? copies_made - MOST_COPIES : 0; at < copies_made; at++) {
        const Copy *copy = &ring[at % MOST_COPIES];
        uintptr_t first = start > copy->start ? start : copy->start;
        uintptr_t end = start + size < copy->start + copy->size ? start + size : copy->start + copy->size;
        if (first < end) memcpy(to + (first - start), copy->bytes + (first - copy->start), end - first);
    }
}

static void read_anywhere(void *to, const void *from, size_t size) {
    if (is_device_address(from)) read_device(to, (uintptr_t)from, size);
    else memmove(to, from, size);
}

void copy_bytes(void *to, const void *from, size_t size) {
    static Copy incoming;
    pthread_mutex_lock(&lock);
    if (!is_device_address(to)) {
        read_anywhere(to, from, size);
    } else if (size <= MOST_BYTES) {
        incoming.start = (uintptr_t)to;
        incoming.size = size;
        read_anywhere(incoming.bytes, from, size);
        ring[copies_made++ % MOST_COPIES] = incoming;
    } else {
        copies_made = 0;
    }
    pthread_mutex_unlock(&lock);
}

void forget_contents(void) {
    /* A pickled object crosses a collective between kernels. The price is that a kernel's result can read as an old
       copy to the same address, so a test must ask for this. */
    if (getenv("SIMULATED_GPU_KEEP_COPIES")) return;
    pthread_mutex_lock(&lock);
    copies_made = 0;
    pthread_mutex_unlock(&lock);
}
