/* What Triton needs of libcuda.so.1. Nothing runs: each launch is handed to `mock_launch`. */
#include <stdint.h>

#include "cuda.h"

int mock_shared_memory;
int (*mock_launch)(CUfunction function, unsigned programs, unsigned threads, unsigned shared,
                   void **parameters);

CUresult cuLaunchKernelEx(const CUlaunchConfig *config, CUfunction function, void **parameters,
                          void **extra) {
  if (config->gridDimX > INT32_MAX || config->gridDimY != 1 || config->gridDimZ != 1)
    return CUDA_ERROR_INVALID_VALUE;
  int failed = mock_launch && mock_launch(function, config->gridDimX, config->blockDimX,
                                          config->sharedMemBytes, parameters);
  return failed ? CUDA_ERROR_LAUNCH_FAILED : CUDA_SUCCESS;
}

CUresult cuGetErrorString(CUresult error, const char **text) {
  *text = error == CUDA_ERROR_INVALID_VALUE ? "the grid must have one axis, of under 2^31 programs"
                                            : "the simulated launch failed";
  return CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
  static uintptr_t loaded;
  *function = (CUfunction)++loaded;
  return CUDA_SUCCESS;
}

/* Host memory passes for the device's. */
CUresult cuPointerGetAttribute(void *out, CUpointer_attribute attribute, CUdeviceptr address) {
  if (attribute == CU_POINTER_ATTRIBUTE_DEVICE_POINTER) *(CUdeviceptr *)out = address;
  if (attribute == CU_POINTER_ATTRIBUTE_MEMORY_TYPE) *(unsigned *)out = CU_MEMORYTYPE_DEVICE;
  return CUDA_SUCCESS;
}

CUresult cuPointerGetAttributes(unsigned count, CUpointer_attribute *attributes, void **out,
                                CUdeviceptr address) {
  for (unsigned n = 0; n < count; n++) cuPointerGetAttribute(out[n], attributes[n], address);
  return CUDA_SUCCESS;
}

/* Of a device's properties, only its shared memory decides anything in Triton. */
CUresult cuDeviceGetAttribute(int *out, CUdevice_attribute attribute, CUdevice device) {
  *out = mock_shared_memory;
  return CUDA_SUCCESS;
}

CUresult cuFuncGetAttribute(int *out, CUfunction_attribute attribute, CUfunction function) {
  *out = attribute == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024 : 0;
  return CUDA_SUCCESS;
}

#define ANSWERS(name, value, ...) \
  CUresult name(__VA_ARGS__) { *out = value; return CUDA_SUCCESS; }
#define IGNORES(name, ...) \
  CUresult name(__VA_ARGS__) { return CUDA_SUCCESS; }

ANSWERS(cuCtxGetCurrent, (CUcontext)1, CUcontext *out)
ANSWERS(cuCtxGetDevice, 0, CUdevice *out)
ANSWERS(cuCtxGetLimit, 0, size_t *out, CUlimit limit)
ANSWERS(cuDeviceGet, ordinal, CUdevice *out, int ordinal)
ANSWERS(cuDevicePrimaryCtxRetain, (CUcontext)1, CUcontext *out, CUdevice device)
ANSWERS(cuDriverGetVersion, 13000, int *out)
ANSWERS(cuModuleLoadData, (CUmodule)1, CUmodule *out, const void *image)
ANSWERS(cuStreamIsCapturing, 0, CUstream stream, CUstreamCaptureStatus *out)
IGNORES(cuCtxSetCurrent, CUcontext context)
IGNORES(cuCtxSetLimit, CUlimit limit, size_t value)
IGNORES(cuFuncSetAttribute, CUfunction function, CUfunction_attribute attribute, int value)
IGNORES(cuFuncSetCacheConfig, CUfunction function, CUfunc_cache preference)
IGNORES(cuModuleUnload, CUmodule module)
