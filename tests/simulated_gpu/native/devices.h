/* The state of the simulated devices, which the stand-ins for CUDA and NVML share. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

#define MIB ((size_t)1 << 20)
#define MOST_DEVICES 16
/* Every byte of a device's UUID but the last, which is its index. */
#define UUID_BYTE 0x11

/* These two read the environment at each call, so that a forked test can choose them before CUDA starts. */
int device_count(void);
size_t device_capacity(void);

size_t bytes_of_this_process(int device);
size_t bytes_of_other_processes(int device);
size_t free_bytes(int device);

bool has_context(int device);
void make_context(int device);

/* Books memory, or returns false if the device is full. */
bool take_bytes(int device, size_t size);
void return_bytes(int device, size_t size);

/* Device addresses are never mapped, so they cost no host memory, and touching one crashes. */
void *new_addresses(size_t size);
bool is_device_address(const void *pointer);

/* An allocation, remembered until it is freed. Pinned memory has HOST for its device. */
#define HOST (-1)
typedef struct {
    void *start;
    size_t size;
    int device;
} Allocation;

void remember(Allocation allocation);
/* Gives a size of 0 for an unknown pointer. */
Allocation forget(void *start);
bool is_pinned(const void *pointer);

/* Gives a stream, event or library handle a value that no other has. Returns success. */
int new_handle(void *handle);
