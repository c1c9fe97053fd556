// A checksum that a GPU computes of its own memory, at the speed of that memory.

#pragma once

#include "cuda_driver.h"
#include "device.h"

namespace tensoryard {

// One GPU's checksum kernel. Its CudaDevice uses it, within a Scope.
class CudaChecksum {
 public:
  // Throws if the driver cannot run the kernel, or if its result for known bytes is wrong.
  uint64_t of(Range range, CUstream stream);

 private:
  uint64_t launch(CUdeviceptr start, size_t size, CUstream stream);

  CUmodule module_ = nullptr;
  CUfunction kernel_ = nullptr;
  CUdeviceptr scratch_ = 0;  // the sum, and then the known bytes
  bool proven_ = false;
};

}  // namespace tensoryard
