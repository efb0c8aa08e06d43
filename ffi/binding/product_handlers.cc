// The FFI target that rounds the operands of float8 products.
#include "binding/decode.h"
#include "binding/handlers.h"
#include "cuda/resources.h"
#include "products/quantize.h"

namespace jo::cuda {
namespace {

using Bytes = ffi::Result<ffi::AnyBuffer>;

Wide type_of(const ffi::AnyBuffer& source) {
  switch (source.element_type()) {
    case ffi::BF16:
      return Wide::kBfloat16;
    case ffi::F16:
      return Wide::kFloat16;
    case ffi::F32:
      return Wide::kFloat32;
    default:
      throw std::invalid_argument("only bfloat16, float16 and float32 are rounded to float8");
  }
}

// An order that is not wanted has an empty buffer.
uint8_t* if_wanted(Bytes& bytes) {
  return bytes->element_count() ? static_cast<uint8_t*>(bytes->untyped_data()) : nullptr;
}

ffi::Error initialize_quantize(ffi::AnyBuffer source, ffi::RemainingArgs, ffi::RemainingRets) {
  return as_error([&] { check(load_quantize(type_of(source)), "load the float8 kernels"); });
}

ffi::Error on_quantize(cudaStream_t stream, ffi::AnyBuffer source, ffi::BufferR0<ffi::F32> largest,
                       Bytes plain, Bytes transposed) {
  return as_error([&] {
    const auto shape = source.dimensions();
    if (shape.size() != 3) throw std::invalid_argument("quantize takes a batch of matrices");
    check(quantize({type_of(source), shape[0], shape[1], shape[2], source.untyped_data(),
                    largest.typed_data(), if_wanted(plain), if_wanted(transposed)},
                   stream),
          "round to float8");
  });
}

}  // namespace

Handlers product_handlers() {
  XLA_FFI_DEFINE_HANDLER(
      kInitialize, initialize_quantize,
      ffi::Ffi::BindInitialize().Arg<ffi::AnyBuffer>().RemainingArgs().RemainingRets());
  XLA_FFI_DEFINE_HANDLER(kExecute, on_quantize,
                         ffi::Ffi::Bind()
                             .Ctx<ffi::PlatformStream<cudaStream_t>>()
                             .Arg<ffi::AnyBuffer>()
                             .Arg<ffi::BufferR0<ffi::F32>>()
                             .Ret<ffi::AnyBuffer>()
                             .Ret<ffi::AnyBuffer>(),
                         {ffi::Traits::kCmdBufferCompatible});
  return {{"quantize", {{"initialize", kInitialize}, {"execute", kExecute}}}};
}

}  // namespace jo::cuda
