// The CPU backend has one memory, so there is nothing to overlap.
#include <cstring>

#include "binding/decode.h"
#include "binding/handlers.h"
#include "core/faults.h"
#include "cpu/run.h"

namespace jo {
namespace {

void run(const Frame& frame) { run_on_host(frame.call(), frame.integer("threads")); }

void warn_if(const Frame& frame) {
  if (*frame.buffer("condition").typed_data<int32_t>()) warn_of_lost_updates();
}

void copy_start(const Frame&) {}

void copy_done(const Frame& frame) {
  const Transfer transfer = frame.transfer();
  for (const Copy& copy :
       transfer.copies(transfer.index ? *transfer.index : transfer.fixed_index)) {
    faults.disturb_worker();
    for (int64_t row = 0; row < copy.rows; ++row) {
      const Copy one = copy.row(row);
      std::memcpy(one.to, one.from, one.bytes);
    }
  }
}

template <auto Body>
ffi::Error handle(ffi::RemainingArgs args, ffi::RemainingRets rets, ffi::Dictionary attributes) {
  return as_error([&] { Body(Frame(args, rets, attributes)); });
}

template <auto Body>
Stages stages() {
  XLA_FFI_DEFINE_HANDLER(kExecute, handle<Body>, bind_frame());
  return {{"execute", kExecute}};
}

}  // namespace

Handlers cpu_handlers() {
  return {{"run", stages<run>()},
          {"copy_start", stages<copy_start>()},
          {"copy_done", stages<copy_done>()},
          {"warn_if", stages<warn_if>()}};
}

}  // namespace jo
