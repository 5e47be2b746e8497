// A fake OpenCL library that lists GPUs as ROCm or Intel's driver does, and computes nothing.
// FAKE_OPENCL=rocm has four cards, with no UUID and no PCI address. ROCR_VISIBLE_DEVICES chooses among
// them, and GPU_DEVICE_ORDINAL among those. FAKE_OPENCL=intel has two cards of two tiles, which share
// their card's PCI address. ZE_AFFINITY_MASK chooses among the tiles.

#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { DEVICES = 4, INVALID_VALUE = -30, DEVICE_NOT_FOUND = -1, DEVICE_NOT_AVAILABLE = -2 };

// A device's handle points at its number.
static int numbers[DEVICES] = {0, 1, 2, 3}, platform;

static int is_rocm(void) { return !strcmp(getenv("FAKE_OPENCL"), "rocm"); }

// Keeps the devices that a list of indices names.
static int choose(int **devices, int count, const char *variable) {
    const char *list = getenv(variable);
    if (!list) return count;
    int *all[DEVICES], kept = 0, index, length;
    memcpy(all, devices, sizeof all);
    while (kept < DEVICES && sscanf(list, "%d%n", &index, &length) == 1 && index >= 0 && index < count) {
        devices[kept++] = all[index];
        list += length + (list[length] == ',');
    }
    return kept;
}

static int answer(const void *value, size_t bytes, size_t room, void *out, size_t *size) {
    if (out && room < bytes) return INVALID_VALUE;
    if (out) memcpy(out, value, bytes);
    if (size) *size = bytes;
    return 0;
}

#define TEXT(text) answer(text, strlen(text) + 1, room, out, size)
#define VALUE(type, ...) answer(&(type){__VA_ARGS__}, sizeof(type), room, out, size)

int clGetPlatformIDs(uint32_t room, void **out, uint32_t *count) {
    if (out && room) *out = &platform;
    if (count) *count = 1;
    return 0;
}

int clGetPlatformInfo(void *id, uint32_t name, size_t room, void *out, size_t *size) {
    if (name != 0x0902) return INVALID_VALUE;
    return TEXT(is_rocm() ? "AMD Accelerated Parallel Processing" : "Intel(R) OpenCL Graphics");
}

int clGetDeviceIDs(void *id, uint64_t type, uint32_t room, int **out, uint32_t *total) {
    int *devices[DEVICES] = {numbers, numbers + 1, numbers + 2, numbers + 3};
    int count = choose(devices, DEVICES, is_rocm() ? "ROCR_VISIBLE_DEVICES" : "ZE_AFFINITY_MASK");
    if (is_rocm()) count = choose(devices, count, "GPU_DEVICE_ORDINAL");
    for (int i = 0; out && i < count && i < (int)room; i++) out[i] = devices[i];
    if (total) *total = count;
    return count ? 0 : DEVICE_NOT_FOUND;
}

int clGetDeviceInfo(const int *device, uint32_t name, size_t room, void *out, size_t *size) {
    typedef uint32_t Words[4];
    char title[40];
    snprintf(title, sizeof title, "fake (not a GPU) #%d", *device);
    switch (name) {
    case 0x1000: return VALUE(uint64_t, 1 << 2);                      // its type: a GPU
    case 0x1001: return VALUE(uint32_t, is_rocm() ? 0x1002 : 0x8086); // its vendor
    case 0x1010: return VALUE(uint64_t, 1 << 30);                     // its largest buffer
    case 0x1027: case 0x1028: return VALUE(uint32_t, 1);              // it and its compiler are available
    case 0x102b: return TEXT(title);
    case 0x1030: return TEXT(is_rocm() ? "cl_khr_fp64" : "cl_khr_device_uuid cl_khr_pci_bus_info");
    case 0x1031: return VALUE(void *, &platform);
    case 0x106a: return VALUE(Words, 0x8086, 0, *device / 2, *device % 2 + 1); // its UUID
    case 0x410f: return VALUE(Words, 0, 0xe0 + *device / 2, 0, 0);             // its PCI address
    default: return INVALID_VALUE;
    }
}

// Notes the device in the file `opened`, and fails.
void *clCreateContext(void *properties, uint32_t count, int **devices, void *notify, void *data, int *error) {
    FILE *log = fopen("opened", "a");
    fprintf(log, "%d\n", *devices[0]);
    fclose(log);
    *error = DEVICE_NOT_AVAILABLE;
    return NULL;
}
