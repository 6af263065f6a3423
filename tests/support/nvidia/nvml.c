/* A fake of NVIDIA's NVML library, for use with the real Python binding. GPU 0 is busy, GPU 1 does
   not report its utilization, and GPU 2 is disconnected from the bus. $NVML_GPUS sets the number of
   GPUs, and the value 0 simulates a driver that is not loaded. */
#include <stdio.h>
#include <stdlib.h>

enum { SUCCESS = 0, NOT_SUPPORTED = 3, DRIVER_NOT_LOADED = 9, GPU_IS_LOST = 15, BAD_VERSION = 25 };
typedef struct { unsigned gpu, memory; } Utilization;
typedef struct { unsigned version; unsigned long long total, reserved, free, used; } Memory;

static unsigned indices[] = {0, 1, 2};

static unsigned get_gpu_count(void) {
    return getenv("NVML_GPUS") ? atoi(getenv("NVML_GPUS")) : 3;
}

int nvmlInitWithFlags(unsigned flags) { return get_gpu_count() ? SUCCESS : DRIVER_NOT_LOADED; }

int nvmlShutdown(void) { return SUCCESS; }

int nvmlDeviceGetCount_v2(unsigned *count) {
    *count = get_gpu_count();
    return SUCCESS;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, unsigned **device) {
    *device = &indices[index];
    return index == 2 ? GPU_IS_LOST : SUCCESS;
}

int nvmlDeviceGetUUID(unsigned *device, char *text, unsigned size) {
    snprintf(text, size, "GPU-abc%u", *device);
    return SUCCESS;
}

int nvmlDeviceGetName(unsigned *device, char *text, unsigned size) {
    snprintf(text, size, "NVIDIA RTX A6000");
    return SUCCESS;
}

int nvmlDeviceGetUtilizationRates(unsigned *device, Utilization *utilization) {
    utilization->gpu = 87;
    return *device ? NOT_SUPPORTED : SUCCESS;
}

int nvmlDeviceGetMemoryInfo_v2(unsigned *device, Memory *memory) {
    memory->total = 48ULL << 30;
    memory->used = *device ? 0 : 12ULL << 30;
    return memory->version == (sizeof *memory | 2 << 24) ? SUCCESS : BAD_VERSION;
}
