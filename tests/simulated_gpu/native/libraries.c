/* cuBLAS, cuDNN and NCCL compute and send nothing. Torch needs little more than their handles and versions. */
#include "contents.h"
#include "devices.h"

int cublasCreate_v2(void *handle) { return new_handle(handle); }

int cublasLtCreate(void *handle) { return new_handle(handle); }

/* Torch gives up on a product for which no algorithm is offered. */
int cublasLtMatmulAlgoGetHeuristic(void *handle, void *operation, void *a, void *b, void *c, void *d, void *preference,
                                   int wanted, void *algorithms, int *found) {
    *found = 1;
    return 0;
}

int cudnnCreate(void *handle) { return new_handle(handle); }

/* Torch accepts any minor release that is at least the one it was built with. */
size_t cudnnGetVersion(void) { return 99900; }

int ncclGetVersion(int *version) {
    *version = 22809;
    return 0;
}

int ncclCommInitRank(void *communicator) { return new_handle(communicator); }

int ncclCommInitRankConfig(void *communicator) { return new_handle(communicator); }

int ncclCommInitAll(void **communicators, int count) {
    for (int at = 0; at < count; at++) new_handle(&communicators[at]);
    return 0;
}

int ncclCommGetAsyncError(void *communicator, int *error) {
    *error = 0;
    return 0;
}

/* A rank gathers only itself. Other collectives leave their buffers alone, which is right for one rank in place. */
int ncclAllGather(const void *sent, void *received, size_t count, int type) {
    /* The order is that of ncclDataType_t, whose later types all take one byte. */
    static const size_t widths[] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2};
    copy_bytes(received, sent, count * ((size_t)type < sizeof widths / sizeof *widths ? widths[type] : 1));
    return 0;
}
