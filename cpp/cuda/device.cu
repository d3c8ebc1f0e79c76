#include "cuda/hardware.h"
#include "cuda/run.h"

namespace bfc::cuda {

Device CurrentDevice(cudaStream_t stream) {
  Device device;
  device.stream = stream;
  int ordinal;
  Check(cudaGetDevice(&ordinal), "find the device");
  Check(cudaDeviceGetAttribute(&device.multiprocessors, cudaDevAttrMultiProcessorCount, ordinal),
        "describe the device");
  return device;
}

}  // namespace bfc::cuda
