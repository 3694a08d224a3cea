#include <cuda_runtime.h>

#include <new>
#include <stdexcept>
#include <string>

#include "launch.h"

namespace ccff {
namespace {

void check(cudaError_t status) {
  if (status != cudaSuccess) cudaGetLastError();  // or the next launch would report it again
  if (status == cudaErrorMemoryAllocation) throw std::bad_alloc();
  if (status != cudaSuccess) throw std::runtime_error(std::string("CUDA: ") + cudaGetErrorString(status));
}

// The batch is on grid axis x, the only one that may exceed 65,535.
template <class Op, class Item>
__global__ void each_pixel(Op op, const Item* items) {
  const int x = blockIdx.y * blockDim.x + threadIdx.x, y = blockIdx.z * blockDim.y + threadIdx.y;
  if (x < op.target.width && y < op.target.height) op(items[blockIdx.x], blockIdx.x, x, y);
}

}  // namespace

template <class Op, class Item>
void launch_cuda(Op op, const std::vector<Item>& items, uintptr_t handle) {
  const auto stream = reinterpret_cast<cudaStream_t>(handle);
  const size_t bytes = items.size() * sizeof(Item);
  const dim3 block(32, 8), grid(items.size(), (op.target.width + 31) / 32, (op.target.height + 7) / 8);
  Item* table = nullptr;
  check(cudaMallocAsync(&table, bytes, stream));
  // A copy from pageable memory is staged before the call returns, so `items` may go.
  cudaError_t status = cudaMemcpyAsync(table, items.data(), bytes, cudaMemcpyHostToDevice, stream);
  if (status == cudaSuccess) {
    each_pixel<<<grid, block, 0, stream>>>(op, table);
    status = cudaGetLastError();
  }
  cudaFreeAsync(table, stream);
  check(status);
}

template void launch_cuda(Align, const std::vector<Source>&, uintptr_t);
template void launch_cuda(Resize, const std::vector<Source>&, uintptr_t);
template void launch_cuda(Unblend, const std::vector<Generated>&, uintptr_t);
template void launch_cuda(Enlarge, const std::vector<Unblended>&, uintptr_t);
template void launch_cuda(Pack, const std::vector<Planes>&, uintptr_t);
template void launch_cuda(DecodeBoxes, const std::vector<Planes>&, uintptr_t);

void clear_cuda(void* data, size_t bytes, uintptr_t stream) {
  check(cudaMemsetAsync(data, 0, bytes, reinterpret_cast<cudaStream_t>(stream)));
}

int cuda_driver() {
  int version = 0;
  cudaDriverGetVersion(&version);
  return version;
}

// With no driver the call fails and leaves the count unwritten.
int cuda_devices() {
  int count = 0;
  return cudaGetDeviceCount(&count) == cudaSuccess ? count : 0;
}

}  // namespace ccff
