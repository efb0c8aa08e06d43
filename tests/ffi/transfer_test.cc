// Storing and fetching layers, as a scan and its backward pass do.
#include "memory/transfer.h"

#include <algorithm>
#include <numeric>

#include "memory/bounce_buffer.h"
#include "simulation.h"

namespace {

using namespace jo;

constexpr int kLayers = 6, kSize = 1000;
using Layer = std::array<int32_t, kSize>;

void start(const Transfer& transfer, cuda::AbortGuard& guard, cudaStream_t stream) {
  cuda::copy_start(transfer, cuda::TransferResources(transfer), guard, stream);
}

// What XLA queues for a scan that adds one to its carry, and for its backward pass. As there, every
// layer uses the same buffers, only the stream knows the index, and its buffer may soon be reused.
struct Scan {
  cuda::AbortGuard guard;
  std::array<Layer, kLayers> stack;
  Layer carry, fetched;
  int32_t index, token;
  std::vector<int32_t> seen;  // by the backward pass: the sum of each layer's input

  Transfer transfer(Direction direction, Layer& layer, const int32_t* at, int64_t fixed = -1) {
    const Slice slice{reinterpret_cast<char*>(&stack), reinterpret_cast<char*>(&layer),
                      sizeof(Layer), kLayers};
    return {direction, {slice}, &token,
            at,        fixed,   direction == Direction::kToHost ? "activations" : ""};
  }

  void run(cudaStream_t stream, int32_t first) {
    enqueue_work(stream, [=, this] { carry.fill(first), index = 0, seen.clear(); });
    for (int i = 0; i < kLayers; ++i) {
      start(transfer(Direction::kToHost, carry, &index), guard, stream);
      cuda::copy_done(transfer(Direction::kToHost, carry, &index), stream);
      enqueue_work(stream, [this] { carry.fill(carry[0] + 1), ++index; });
    }
    start(transfer(Direction::kToDevice, fetched, nullptr, kLayers - 1), guard, stream);
    cuda::copy_done(transfer(Direction::kToDevice, fetched, nullptr, kLayers - 1), stream);
    for (int i = kLayers; i-- > 0;) {
      enqueue_work(stream, [=, this] { carry = fetched, index = i - 1; });
      start(transfer(Direction::kToDevice, fetched, &index), guard, stream);
      enqueue_work(stream, [this] { index = kLayers; });
      enqueue_work(stream,
                   [this] { seen.push_back(std::reduce(carry.begin(), carry.end()) / kSize); });
      cuda::copy_done(transfer(Direction::kToDevice, fetched, &index), stream);
    }
    cudaStreamSynchronize(stream);
  }
};

// One buffer takes each layer in turn, and gives it back with a hundred added.
bool exchanges(Scan& scan, cudaStream_t stream) {
  int32_t other_token;
  enqueue_work(stream, [&] {
    for (int i = 0; i < kLayers; ++i) scan.stack[i].fill(i);
  });
  for (int i = 0; i <= kLayers; ++i) {
    Transfer store = scan.transfer(Direction::kToHost, scan.fetched, nullptr, i - 1);
    Transfer fetch = scan.transfer(Direction::kToDevice, scan.fetched, nullptr, i);
    store.is_exchange = fetch.is_exchange = true;
    fetch.token = &other_token;
    for (const Transfer& half : {store, fetch}) start(half, scan.guard, stream);
    for (const Transfer& half : {store, fetch}) cuda::copy_done(half, stream);
    enqueue_work(stream, [&] { scan.fetched.fill(scan.fetched[0] + 100); });
  }
  cudaStreamSynchronize(stream);
  int32_t expected = 100;
  return std::ranges::all_of(scan.stack, [&](const Layer& x) { return x.back() == expected++; });
}

// The layer's kernel ends only once the copy has, so a copy that waited for the kernel would hang.
bool overlaps(Scan& scan, cudaStream_t stream) {
  const Transfer transfer = scan.transfer(Direction::kToHost, scan.carry, &scan.index);
  enqueue_work(stream, [&] { scan.index = 0; });
  start(transfer, scan.guard, stream);
  std::promise<void> copied;
  enqueue_work(stream, [&] { copied.get_future().wait(); });
  cuda::copy_done(transfer, stream);
  SimulatedStream other;  // whose empty transfer follows that copy on its stream
  const Transfer probe{Direction::kToHost, {}, &other, nullptr, 0, "activations"};
  cuda::AbortGuard guard;
  start(probe, guard, &other);
  cuda::copy_done(probe, &other);
  cudaStreamSynchronize(&other);
  const bool done = scan.stack[0] == scan.carry;
  copied.set_value();
  cudaStreamSynchronize(stream);
  return done;
}

bool refuses_a_moved_buffer(Scan& scan, cudaStream_t stream) {
  start(scan.transfer(Direction::kToHost, scan.carry, nullptr, 0), scan.guard, stream);
  return throws([&] {
    cuda::copy_done(scan.transfer(Direction::kToHost, scan.fetched, nullptr, 0), stream);
  });
}

// The memory is let go while a fetch from it is still queued, as JAX may do.
bool frees_after_the_copy(Scan& scan, cudaStream_t stream, bool cannot_register) {
  faults.cannot_register = cannot_register;
  // Large enough for several threads to fault its pages in.
  auto memory = std::make_unique<cuda::Pinned>(8 << 20, 0, "weights");
  Transfer transfer = scan.transfer(Direction::kToDevice, scan.fetched, nullptr, 0);
  transfer.slices[0].stack = memory->data();
  scan.fetched.fill(-1);
  enqueue_work(stream, [] { std::this_thread::sleep_for(std::chrono::milliseconds(50)); });
  start(transfer, scan.guard, stream);
  cuda::copy_done(transfer, stream);
  memory.reset();
  const bool freed = cuda::pinned_usage().by_tag["weights"].current == 0;
  cudaStreamSynchronize(stream);
  return freed && scan.fetched == Layer{};
}

// The stream still writes to a bounce buffer that has been given back.
bool reuses_or_frees_a_bounce_buffer_once_it_is_idle(cudaStream_t stream, bool reuses) {
  cuda::Device& device = cuda::Device::current();
  cuda::set_bounce_cache_limit(reuses ? 1 << 30 : 0);
  std::atomic<bool> written = false;
  {
    cuda::BounceBuffer buffer(1 << 14, device);
    enqueue(stream, [&written, data = buffer.data()] {
      std::this_thread::sleep_for(std::chrono::milliseconds(50));
      *data = 1, written = true;
    });
    buffer.busy_until(device.mark(stream));
  }
  if (reuses) cuda::BounceBuffer(1 << 14, device);
  const bool waited = written;
  cudaStreamSynchronize(stream);
  return waited;
}

}  // namespace

void test_transfers() {
  cuda::Device& device = cuda::Device::current();
  Scan scan{};
  int32_t first = 0;
  with_each_slow({device.layers_to_device, device.layers_to_host}, [&](cudaStream_t xla) {
    expect(refuses_a_moved_buffer(scan, xla), "an error for a buffer that moved");
    for (const bool lose_events : {true, false}) {
      faults.lose_events = lose_events;
      scan.run(xla, first += 10);
      std::vector<int32_t> inputs(kLayers);
      std::iota(inputs.rbegin(), inputs.rend(), first);
      expect(scan.seen == inputs, "every layer's input, last first");
      expect(exchanges(scan, xla), "each layer stored before the next takes its buffer");
    }
  });
  expect(cuda::borrowed_bytes()["activations"] == sizeof(scan.stack), "one stack's bytes");
  SimulatedStream xla;
  for (const bool either : {false, true}) {
    expect(frees_after_the_copy(scan, &xla, !either), "zeros from freed memory");
    expect(reuses_or_frees_a_bounce_buffer_once_it_is_idle(&xla, either), "an idle bounce buffer");
  }
  scan.carry.fill(-1);
  expect(overlaps(scan, &xla), "a copy beside the kernel");
}
