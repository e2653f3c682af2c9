// Stands in for the CUDA driver, and with -DNVRTC for its compiler, so that the CUDA transport runs
// without a GPU. Device memory is host memory, and kernels do nothing.
//
// STAND_IN_CARD    The compute capability, such as 86.
// STAND_IN_DRIVER  The latest CUDA that the driver runs, such as 12040. The default is 13000.
// STAND_IN_NVRTC   The compiler's version, in the same form.
// STAND_IN_REFUSE  The call that fails: "allocation 7", "compile 0", "load 3" or "launch 12".
// STAND_IN_FULL    If it is set, every allocation after a refused one fails too.
// STAND_IN_LOG     A file that gets a line for each such call, and "refused" after the one that failed.
//                  A launch has its kernel's name, and with a real NVRTC the first int of its last argument.

#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define SUCCEEDS(name) int name() { return 0; }

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

// Logs a call, and tells whether it is the one to refuse.
static int is_refused(const char *kind, int *count, const char *detail) {
    char call[64];
    pthread_mutex_lock(&lock);
    snprintf(call, sizeof call, "%s %d", kind, (*count)++);
    const char *refused = getenv("STAND_IN_REFUSE"), *path = getenv("STAND_IN_LOG");
    int refuses = refused && !strcmp(refused, call);
    FILE *log = path ? fopen(path, "a") : NULL;
    if (log) {
        fprintf(log, "%s %s\n%s", kind, detail, refuses ? "refused\n" : "");
        fclose(log);
    }
    pthread_mutex_unlock(&lock);
    return refuses;
}

static int version_in(const char *variable) { return getenv(variable) ? atoi(getenv(variable)) : 13000; }

#ifdef NVRTC

enum { COMPILATION_ERROR = 6 };
static const char LOG[] = "error: the stand-in refuses this kernel";

SUCCEEDS(nvrtcCreateProgram)
SUCCEEDS(nvrtcDestroyProgram)

int nvrtcVersion(int *major, int *minor) {
    *major = version_in("STAND_IN_NVRTC") / 1000, *minor = version_in("STAND_IN_NVRTC") % 1000 / 10;
    return 0;
}

int nvrtcGetNumSupportedArchs(int *count) { *count = 6; return 0; }

int nvrtcGetSupportedArchs(int *cards) {
    int known[] = {75, 80, 86, 89, 90, version_in("STAND_IN_NVRTC") >= 12080 ? 120 : 90};
    memcpy(cards, known, sizeof known);
    return 0;
}

int nvrtcCompileProgram() {
    static int count;
    return is_refused("compile", &count, "") ? COMPILATION_ERROR : 0;
}

int nvrtcGetPTXSize(void *program, size_t *size) { *size = 1; return 0; }
int nvrtcGetPTX(void *program, char *ptx) { *ptx = 0; return 0; }
int nvrtcGetProgramLogSize(void *program, size_t *size) { *size = sizeof LOG; return 0; }
int nvrtcGetProgramLog(void *program, char *log) { strcpy(log, LOG); return 0; }

#else

enum { OUT_OF_MEMORY = 2, LAUNCH_OUT_OF_RESOURCES = 701 };
static const size_t CARD_BYTES = (size_t)8 << 30;
static __thread void *context;

SUCCEEDS(cuInit)
SUCCEEDS(cuCtxSynchronize)
SUCCEEDS(cuDeviceGetLuid)
SUCCEEDS(cuDevicePrimaryCtxRelease_v2)
SUCCEEDS(cuEventDestroy_v2)
SUCCEEDS(cuEventRecord)
SUCCEEDS(cuEventSynchronize)
SUCCEEDS(cuFuncSetAttribute)
SUCCEEDS(cuMemHostRegister_v2)
SUCCEEDS(cuMemHostUnregister)
SUCCEEDS(cuModuleUnload)
SUCCEEDS(cuStreamDestroy_v2)
SUCCEEDS(cuStreamSynchronize)
SUCCEEDS(cuStreamWaitEvent)
SUCCEEDS(cuTensorMapEncodeIm2col)
SUCCEEDS(cuTensorMapEncodeTiled)

// Any address will do as a handle.
static int open_handle(void **handle) { *handle = &lock; return 0; }

int cuDevicePrimaryCtxRetain(void **handle) { return open_handle(handle); }
int cuEventCreate(void **handle) { return open_handle(handle); }
int cuStreamCreate(void **handle) { return open_handle(handle); }
int cuCtxSetCurrent(void *handle) { context = handle; return 0; }
int cuCtxGetCurrent(void **handle) { *handle = context; return 0; }
int cuDeviceGet(int *device) { *device = 0; return 0; }
int cuDeviceGetName(char *name) { strcpy(name, "Stand-in"); return 0; }
int cuDeviceGetPCIBusId(char *id) { strcpy(id, "0000:01:00.0"); return 0; }
int cuDriverGetVersion(int *version) { *version = version_in("STAND_IN_DRIVER"); return 0; }
int cuDeviceGetCount(int *count) { *count = 1; return 0; }
int cuDeviceTotalMem_v2(size_t *total) { *total = CARD_BYTES; return 0; }
int cuMemGetInfo_v2(size_t *free, size_t *total) { *free = *total = CARD_BYTES; return 0; }

int cuGetErrorString(int error, const char **text) {
    *text = error == OUT_OF_MEMORY ? "out of memory" : "too many resources requested for launch";
    return 0;
}

int cuGetErrorName(int error, const char **name) { return cuGetErrorString(error, name); }

int cuDeviceGetAttribute(int *value, int attribute) {
    int card = atoi(getenv("STAND_IN_CARD"));
    int shared_bytes = (card == 90 ? 228 : card == 80 ? 164 : card == 75 ? 65 : 100) << 10;
    switch (attribute) {
    case 1: case 2: case 3: *value = 1024; break; // A block's threads, width and height
    case 4: *value = 64; break;                   // Its depth
    case 5: *value = INT32_MAX; break;            // A grid's width
    case 6: case 7: *value = 65535; break;        // Its height and depth
    case 10: *value = 32; break;                  // A warp's threads
    case 16: *value = 128; break;                 // Multiprocessors
    case 75: *value = card / 10; break;
    case 76: *value = card % 10; break;
    case 81: *value = shared_bytes; break;        // Of a multiprocessor
    case 97: *value = shared_bytes - 1024; break; // Of a block
    default: *value = 0;
    }
    return 0;
}

int cuMemAllocHost_v2(void **address, size_t bytes) { *address = calloc(1, bytes); return 0; }
int cuMemHostGetDevicePointer_v2(void **address, void *host) { *address = host; return 0; }
int cuMemFreeHost(void *address) { free(address); return 0; }
int cuMemFree_v2(void *address) { return cuMemFreeHost(address); }
int cuMemFreeAsync(void *address) { return cuMemFreeHost(address); }

static __thread int has_just_refused;

int cuMemAllocAsync(void **address, size_t bytes) {
    static int count, is_full;
    has_just_refused = is_refused("allocation", &count, "") || is_full;
    is_full = has_just_refused && getenv("STAND_IN_FULL");
    return has_just_refused ? OUT_OF_MEMORY : cuMemAllocHost_v2(address, bytes);
}

// CubeCL 0.10 calls it only when `cuMemAllocAsync` has failed.
int cuMemAlloc_v2(void **address, size_t bytes) {
    return has_just_refused ? OUT_OF_MEMORY : cuMemAllocAsync(address, bytes);
}

int cuMemcpyHtoDAsync_v2(void *to, const void *from, size_t bytes) { memcpy(to, from, bytes); return 0; }
int cuMemcpyDtoHAsync_v2(void *to, const void *from, size_t bytes) { memcpy(to, from, bytes); return 0; }
int cuMemcpyDtoDAsync_v2(void *to, const void *from, size_t bytes) { memcpy(to, from, bytes); return 0; }

typedef struct { size_t x, y; int is_on; char *host, *device; void *array; size_t pitch; } Side;
typedef struct { Side from, to; size_t width, height; } Copy2D;

int cuMemcpy2DAsync_v2(const Copy2D *copy) {
    char *from = copy->from.host ? copy->from.host : copy->from.device;
    char *to = copy->to.host ? copy->to.host : copy->to.device;
    for (size_t row = 0; row < copy->height; row++)
        memcpy(to + row * copy->to.pitch, from + row * copy->from.pitch, copy->width);
    return 0;
}

int cuModuleLoadData(char **module, const char *ptx) {
    static int count;
    *module = strdup(ptx);
    return is_refused("load", &count, "") ? OUT_OF_MEMORY : 0;
}

typedef struct { char *name; int parameters; } Function;

int cuModuleGetFunction(Function **function, const char *ptx, const char *name) {
    *function = calloc(1, sizeof(Function));
    (*function)->name = strdup(name);
    const char *at = strstr(ptx, ".entry"), *end = at ? strchr(at, ')') : NULL;
    while (at && (at = strstr(at + 1, ".param")) && at < end) (*function)->parameters++;
    return 0;
}

int cuLaunchKernel(const Function *function, int x, int y, int z, int width, int height, int depth,
                   int shared_bytes, void *stream, int **arguments) {
    static int count;
    char detail[256];
    int last = function->parameters ? *arguments[function->parameters - 1] : 0;
    snprintf(detail, sizeof detail, "%s (%d)", function->name, last);
    return is_refused("launch", &count, detail) ? LAUNCH_OUT_OF_RESOURCES : 0;
}

#endif
