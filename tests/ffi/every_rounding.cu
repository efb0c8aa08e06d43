// Runs the float8 kernel on ragged matrices, each array in an allocation of its exact size, for
// compute-sanitizer. Run it with `make sanitize`.
#include <cstdio>

#include "cuda/resources.h"
#include "products/quantize.h"

using namespace jo::cuda;

template <class T>
T* allocated(int64_t bytes) {
  T* data;
  check(cudaMalloc(&data, bytes), "allocate");
  check(cudaMemset(data, 0x3C, bytes), "fill");
  return data;
}

int main() {
  constexpr int64_t kShapes[][3] = {
      {1, 1, 1}, {1, 8, 8}, {3, 136, 264}, {2, 131, 257}, {1, 5, 1024}};
  int runs = 0;
  for (const Wide type : {Wide::kBfloat16, Wide::kFloat16, Wide::kFloat32}) {
    for (const auto& [batch, rows, columns] : kShapes) {
      for (const int orders : {1, 2, 3}) {
        const int64_t size = batch * rows * columns;
        const auto bytes = [&](int order) {
          return orders & order ? allocated<uint8_t>(size) : nullptr;
        };
        const void* source = allocated<void>(size * (type == Wide::kFloat32 ? 4 : 2));
        check(
            quantize({type, batch, rows, columns, source, allocated<float>(4), bytes(1), bytes(2)},
                     nullptr),
            "round");
        ++runs;
      }
    }
  }
  check(cudaDeviceSynchronize(), "finish");
  printf("%d roundings ran\n", runs);
}
