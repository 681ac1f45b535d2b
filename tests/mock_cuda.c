// As much of libcuda.so.1 as Triton calls. It runs nothing, and hands each launch to `on_launch`.

#include <cuda.h>
#include <stdint.h>
#include <string.h>

void (*on_launch)(const CUlaunchConfig *config, CUfunction function, void **parameters);

CUresult cuLaunchKernelEx(const CUlaunchConfig *config, CUfunction function, void **parameters,
                          void **extra) {
  on_launch(config, function, parameters);
  return CUDA_SUCCESS;
}

// Packs every argument into the map, with the address in its first word.
CUresult cuTensorMapEncodeTiled(CUtensorMap *map, CUtensorMapDataType dtype, cuuint32_t rank,
                                void *address, const cuuint64_t *shape, const cuuint64_t *strides,
                                const cuuint32_t *block, const cuuint32_t *steps,
                                CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion promotion, CUtensorMapFloatOOBfill fill) {
  uint8_t modes[] = {dtype, rank, interleave, swizzle, promotion, fill};
  cuuint64_t *words = memset(map, 0, sizeof *map);
  words[0] = (cuuint64_t)address;
  memcpy(words + 2, modes, sizeof modes);  // Triton clears a bit of word 1
  memcpy(words + 3, shape, rank * sizeof *shape);
  memcpy(words + 8, strides, (rank - 1) * sizeof *strides);
  memcpy(words + 12, block, rank * sizeof *block);
  return CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
  static uintptr_t loaded;
  *function = (CUfunction)++loaded;
  return CUDA_SUCCESS;
}

CUresult cuPointerGetAttribute(void *answer, CUpointer_attribute which, CUdeviceptr address) {
  *(CUdeviceptr *)answer = address;
  return CUDA_SUCCESS;
}

#define ANSWER(value) { *answer = (value); return CUDA_SUCCESS; }
CUresult cuCtxGetCurrent(CUcontext *answer) ANSWER((CUcontext)1)
CUresult cuDeviceGet(CUdevice *answer, int index) ANSWER(index)
CUresult cuDriverGetVersion(int *answer) ANSWER(CUDA_VERSION)
CUresult cuModuleLoadData(CUmodule *answer, const void *image) ANSWER((CUmodule)1)
// Of these, Triton acts only on the most shared bytes and the most threads.
CUresult cuDeviceGetAttribute(int *answer, CUdevice_attribute which, CUdevice device) ANSWER(232448)
CUresult cuFuncGetAttribute(int *answer, CUfunction_attribute which, CUfunction f) ANSWER(1024)

#define IGNORE { return CUDA_SUCCESS; }
CUresult cuFuncSetAttribute(CUfunction f, CUfunction_attribute which, int value) IGNORE
CUresult cuFuncSetCacheConfig(CUfunction f, CUfunc_cache config) IGNORE
CUresult cuModuleUnload(CUmodule module) IGNORE

// Triton's module must find these to load, but a launch never reaches them.
#define REFUSE { return CUDA_ERROR_NOT_SUPPORTED; }
CUresult cuCtxGetDevice(CUdevice *device) REFUSE
CUresult cuCtxGetLimit(size_t *value, CUlimit limit) REFUSE
CUresult cuCtxSetCurrent(CUcontext context) REFUSE
CUresult cuCtxSetLimit(CUlimit limit, size_t value) REFUSE
CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) REFUSE
CUresult cuGetErrorString(CUresult error, const char **text) REFUSE
CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus *status) REFUSE
