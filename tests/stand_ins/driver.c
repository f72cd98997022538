/* Stands in for the CUDA driver. As on a GPU, queued work is done only when it is waited for. */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef struct { void (*kernel)(void); void *to; const void *from; size_t size; } Step;
static Step queue[16], *capture;
static int queued;
static __thread void *context;
enum { NO_CONTEXT = 201, CAPTURE_FAILED = 900 };

static int enqueue(Step step) {
    if (!context) return NO_CONTEXT;
    if (capture) *capture = step; else queue[queued++] = step;
    return 0;
}
static int allocate(void **pointer, size_t size) {
    *pointer = calloc(1, size);
    return context ? 0 : NO_CONTEXT;
}
int launch(void (*kernel)(void)) { return enqueue((Step){kernel}); }

int cuInit(unsigned flags) { return getenv("GPU_NAME") ? 0 : 100; }
int cuGetErrorName(int status, const char **name) { *name = "CUDA_ERROR"; return 0; }
int cuDeviceGet(int *device, int ordinal) { *device = ordinal; return 0; }
int cuDeviceGetName(char *name, int size, int device) {
    snprintf(name, size, "%s", getenv("GPU_NAME"));
    return 0;
}
int cuDeviceGetAttribute(int *value, int attribute, int device) {
    int capability = atoi(getenv("GPU_SM"));
    *value = attribute == 75 ? capability / 10 : capability % 10;
    return 0;
}
int cuDriverGetVersion(int *version) { *version = 12060; return 0; }
int cuDeviceTotalMem_v2(size_t *bytes, int device) { *bytes = 8ull << 30; return 0; }
int cuDevicePrimaryCtxRetain(void **found, int device) { *found = queue; return 0; }
int cuCtxSetCurrent(void *given) { context = given; return 0; }
int cuMemAllocHost_v2(void **pointer, size_t size) { return allocate(pointer, size); }
int cuMemAlloc_v2(void **pointer, size_t size) { return allocate(pointer, size); }
int cuMemFreeHost(void *pointer) { free(pointer); return 0; }
int cuMemFree_v2(void *pointer) { free(pointer); return 0; }
int cuStreamCreate(void **stream, unsigned flags) { *stream = queue; return 0; }
int cuStreamDestroy_v2(void *stream) { return 0; }
int cuMemcpyHtoDAsync_v2(void *to, const void *from, size_t size, void *stream) {
    return enqueue((Step){NULL, to, from, size});
}
int cuMemcpyDtoHAsync_v2(void *to, const void *from, size_t size, void *stream) {
    return enqueue((Step){NULL, to, from, size});
}
int cuStreamSynchronize(void *stream) {
    for (Step *step = queue; step < queue + queued; step++)
        if (step->kernel) step->kernel(); else memcpy(step->to, step->from, step->size);
    queued = 0;
    return 0;
}
int cuStreamBeginCapture_v2(void *stream, int mode) { capture = calloc(1, sizeof(Step)); return 0; }
int cuStreamEndCapture(void *stream, Step **graph) {
    *graph = capture;
    capture = NULL;
    return getenv("GPU_CANNOT_CAPTURE") ? CAPTURE_FAILED : 0;
}
int cuGraphInstantiateWithFlags(Step **runnable, Step *graph, uint64_t flags) {
    *runnable = graph;
    return 0;
}
int cuGraphLaunch(Step *graph, void *stream) { return enqueue(*graph); }
int cuGraphDestroy(Step *graph) { return 0; }
int cuGraphExecDestroy(Step *graph) { free(graph); return 0; }
