// One process drives several devices, each from a thread, as XLA does.
#include <barrier>

#include "memory/transfer.h"
#include "simulation.h"
#include "update_model.h"

namespace {

using namespace std::chrono_literals;

// Device 0 is left out, since the other tests have allocated all that it needs.
constexpr int kDevices = kSimulatedDevices - 1;

template <class Body>
void on_each_device(Body body) {
  std::vector<std::jthread> threads;
  for (int ordinal = 1; ordinal <= kDevices; ++ordinal) {
    threads.emplace_back([=] {
      cudaSetDevice(ordinal);
      body(ordinal);
      expect(current_device() == ordinal, "a thread that is still on its device");
    });
  }
}

// A loop in which the devices' streams meet in a collective before each update and each fetch.
void test_collectives(const Model& plain, Case given) {
  given.transport.host.devices = kDevices;
  std::atomic<int> allocated;
  std::barrier collective(kDevices);
  std::barrier initialized(kDevices, [&]() noexcept { allocated = allocations.load(); });
  on_each_device([&](int ordinal) {
    SimulatedStream xla;
    xla.delay_us = 300 * ordinal;
    Model model;
    int32_t stack[] = {ordinal, 10 * ordinal}, layer, index, token, sum = 0;
    const Slice slice{reinterpret_cast<char*>(stack), reinterpret_cast<char*>(&layer), 4, 2};
    const Transfer fetch{Direction::kToDevice, {slice}, &token, &index, -1, ""};
    const cuda::UpdateResources for_update = initialize(model, given);
    const cuda::TransferResources for_fetch(fetch);
    initialized.arrive_and_wait();

    cuda::AbortGuard guard;
    for (int call = 0; call < 2; ++call) {
      enqueue(&xla, [&, call] { collective.arrive_and_wait(), index = call; });
      cuda::copy_start(fetch, for_fetch, guard, &xla);
      asynchronous_call(model, given, for_update, call, &xla);
      cuda::copy_done(fetch, &xla);
      enqueue(&xla, [&] { sum += layer, collective.arrive_and_wait(); });
    }
    cudaStreamSynchronize(&xla);
    expect(model.seen == plain.seen && sum == 11 * ordinal, given.name);
    expect(allocations == allocated, "no allocation while a program runs");
  });
}

// The first device's uploads are held up, and soon its host threads, until the others are done.
void test_that_none_waits_behind_another(const Model& plain, const Case& given) {
  std::promise<void> done[kDevices];
  std::atomic<bool> gave_up = false;
  on_each_device([&](int ordinal) {
    SimulatedStream xla;
    if (ordinal == 1) {
      enqueue(cuda::Device::current().to_device, [&] {
        for (int other = 1; other < kDevices; ++other) {
          if (done[other].get_future().wait_for(20s) == std::future_status::timeout) gave_up = true;
        }
      });
    }
    Model model;
    const cuda::UpdateResources resources = initialize(model, given);
    if (ordinal > 1) std::this_thread::sleep_for(200ms);
    for (int call = 0; call < 2; ++call) asynchronous_call(model, given, resources, call, &xla);
    cudaStreamSynchronize(&xla);
    done[ordinal - 1].set_value();
    cuda::Device::current().drain();
    expect(model.seen == plain.seen && !gave_up, "an update beside a device that is held up");
  });
}

void test_that_pinning_leaves_a_thread_where_it_was() {
  for (char* const before : {static_cast<char*>(nullptr), &contexts[0], &contexts[1]}) {
    std::jthread([=] {
      context = before;
      cuda::Pinned(1, 2, "state");
      expect(context == before, "the context that the thread had");
    });
  }
}

}  // namespace

void test_devices() {
  const Model plain = plain_step();
  for (const Case& given : kCases) test_collectives(plain, given);
  for (const Case& given : {kByThreads, kByRing}) test_that_none_waits_behind_another(plain, given);
  test_that_pinning_leaves_a_thread_where_it_was();
}
