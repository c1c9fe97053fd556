#include "cuda_checksum.h"

#include <algorithm>

#include "error.h"

namespace tensoryard {
namespace {

constexpr size_t kThreads = 256;
constexpr size_t kWordsPerThread = 64;
constexpr size_t kMostBlocks = 2048;
constexpr size_t kKnownWords = 3 * kThreads * kWordsPerThread + 5;  // several blocks, unevenly

// The checksum is the sum of these terms. For a given index this permutes the words, so one changed
// word always changes the sum.
uint64_t term(uint64_t word, uint64_t index) {
  word = (word ^ index * 0x9e3779b97f4a7c15) * 0xbf58476d1ce4e5b9;
  word = (word ^ word >> 32) * 0x94d049bb133111eb;
  return word ^ word >> 29;
}

// The same in PTX, which the driver compiles, so that building the library needs no CUDA compiler.
constexpr char kSource[] = R"(
.version 6.0
.target sm_60
.address_size 64
.visible .entry tensoryard_checksum(.param .u64 words, .param .u64 count, .param .u64 total) {
  .reg .pred %done;
  .reg .b32 %block, %width, %lane, %blocks;
  .reg .b64 %start, %count, %index, %stride, %sum, %word, %t;
  ld.param.u64 %start, [words];
  cvta.to.global.u64 %start, %start;
  ld.param.u64 %count, [count];
  mov.u32 %block, %ctaid.x;
  mov.u32 %width, %ntid.x;
  mov.u32 %lane, %tid.x;
  mov.u32 %blocks, %nctaid.x;
  cvt.u64.u32 %t, %lane;
  mad.wide.u32 %index, %block, %width, %t;
  mul.wide.u32 %stride, %blocks, %width;
  mov.u64 %sum, 0;
NEXT:
  setp.ge.u64 %done, %index, %count;
  @%done bra END;
  mad.lo.u64 %t, %index, 8, %start;
  ld.global.u64 %word, [%t];
  mul.lo.u64 %t, %index, 0x9e3779b97f4a7c15;
  xor.b64 %word, %word, %t;
  mul.lo.u64 %word, %word, 0xbf58476d1ce4e5b9;
  shr.u64 %t, %word, 32;
  xor.b64 %word, %word, %t;
  mul.lo.u64 %word, %word, 0x94d049bb133111eb;
  shr.u64 %t, %word, 29;
  xor.b64 %word, %word, %t;
  add.u64 %sum, %sum, %word;
  add.u64 %index, %index, %stride;
  bra NEXT;
END:
  ld.param.u64 %t, [total];
  cvta.to.global.u64 %t, %t;
  red.global.add.u64 [%t], %sum;
  ret;
}
)";

}  // namespace

uint64_t CudaChecksum::of(Range range, CUstream stream) {
  if (!proven_) {
    if (!module_) TY_CUDA(cuModuleLoadData, &module_, kSource);
    TY_CUDA(cuModuleGetFunction, &kernel_, module_, "tensoryard_checksum");
    if (!scratch_) TY_CUDA(cuMemAlloc_v2, &scratch_, 8 + 8 * kKnownWords);
    TY_CUDA(cuMemsetD8Async, scratch_ + 8, 0x5a, 8 * kKnownWords, stream);
    uint64_t expected = 0;
    for (size_t index = 0; index < kKnownWords; ++index)
      expected += term(0x5a5a5a5a5a5a5a5a, index);
    proven_ = launch(scratch_ + 8, 8 * kKnownWords, stream) == expected;
    if (!proven_) throw Error(TY_DEVICE_FAILED, "The checksum kernel gave a wrong result.");
  }
  return launch(reinterpret_cast<CUdeviceptr>(range.start), range.size, stream);
}

uint64_t CudaChecksum::launch(CUdeviceptr start, size_t size, CUstream stream) {
  uint64_t count = size / 8, sum = 0;
  auto blocks =
      static_cast<unsigned>(std::min(count / kThreads / kWordsPerThread + 1, kMostBlocks));
  void* arguments[] = {&start, &count, &scratch_};
  TY_CUDA(cuMemsetD8Async, scratch_, 0, sizeof sum, stream);
  TY_CUDA(cuLaunchKernel, kernel_, blocks, 1, 1, kThreads, 1, 1, 0, stream, arguments, nullptr);
  TY_CUDA(cuStreamSynchronize, stream);
  TY_CUDA(cuMemcpyDtoH_v2, &sum, scratch_, sizeof sum);
  return sum;
}

}  // namespace tensoryard
