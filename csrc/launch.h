// Runs a per-pixel operation from pixel.h or enlarge.h over a whole batch.
#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>
#include <vector>

#ifndef __CUDACC__
#include "avx2.h"
#endif
#include "enlarge.h"
#include "pixel.h"

namespace ccff {

// On the calling thread: callers run one batch per core.
template <class Op, class Item>
void launch_cpu(const Op& shared, const std::vector<Item>& items) {
  const Op op = shared;  // local copies, which the compiler knows that no store can change
  for (int n = 0; n < int(items.size()); ++n) {
    const Item item = items[n];
#ifdef CCFF_AVX2
    if constexpr (!std::is_same_v<Op, DecodeBoxes> && !std::is_same_v<Op, Unblend>) {
      if (avx2::present()) {
        avx2::run(op, item, n);
        continue;
      }
    }
#endif
    for (int y = 0; y < op.target.height; ++y) {
      for (int x = 0; x < op.target.width; ++x) op(item, n, x, y);
    }
  }
}

// One kernel launch on `stream`. Returns without waiting for it.
template <class Op, class Item>
void launch_cuda(Op op, const std::vector<Item>& items, uintptr_t stream);

void clear_cuda(void* data, size_t bytes, uintptr_t stream);

int cuda_devices();

// The newest CUDA that the driver runs, as 1000 * major + 10 * minor. It is 0 with no driver.
int cuda_driver();

}  // namespace ccff
