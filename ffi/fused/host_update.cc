#include "fused/host_update.h"

#include <algorithm>

#include "core/range.h"
#include "cuda/kernels.h"

namespace jo::cuda {

// A pipeline, with a bounce buffer if it `copies`. It lasts while some call uses it.
class Channel final : Link {
 public:
  Channel(Device& device, std::vector<Worker*> workers, int64_t chunk_bytes, bool copies)
      : device_(device),
        bounce_(copies ? std::make_unique<BounceBuffer>(
                             Pipeline::bounce_bytes(workers.size(), chunk_bytes), device)
                       : nullptr),
        slots_(workers.size() * Pipeline::kSlotsPerWorker),
        pipeline_(*this, device.feeder, std::move(workers), copies ? bounce_->data() : nullptr,
                  chunk_bytes) {}

  ~Channel() override {
    try {
      const OnDevice scope(device_.ordinal);
      if (bounce_) bounce_->busy_until(device_.mark(device_.to_device));
    } catch (const std::runtime_error&) {
      device_.drain();
    }
  }

  void submit(HostJob& job) { pipeline_.submit(job); }

 private:
  void download(int slot, std::span<const Copy> copies) override {
    slots_[slot].hold(device_.to_host);
    device_.download(copies);
    slots_[slot] = device_.mark_for_host(device_.to_host);
  }

  void await_download(int slot) override {
    const OnDevice scope(device_.ordinal);
    slots_[slot].await();
  }

  void upload(int slot, Copy copy) override {
    const ProfileRange range("jax_offload upload");
    const OnDevice scope(device_.ordinal);
    device_.upload({&copy, 1});
    slots_[slot] = device_.mark(device_.to_device);
  }

  Device& device_;
  const std::unique_ptr<BounceBuffer> bounce_;
  std::vector<Event> slots_;  // the end of each slot's last copy
  Pipeline pipeline_;
};

namespace {

class Channels {
 public:
  explicit Channels(Device& device) : device_(device) {}

  std::shared_ptr<Channel> open(HostSettings settings, bool copies) {
    std::lock_guard lock(mutex_);
    std::shared_ptr<Channel> channel = open_[{settings, copies}].lock();
    if (!channel) {
      open_[{settings, copies}] = channel =
          std::make_shared<Channel>(device_, pool_for(settings.devices).workers(settings.threads),
                                    settings.chunk_bytes, copies);
    }
    return channel;
  }

 private:
  // Workers wait for their device, so no other may share them. A lone device has all the cores.
  Pool& pool_for(int devices) {
    if (devices == 1 || pools_.contains(devices)) return pools_[devices];
    return pools_.emplace(devices, locality_of_device(device_.ordinal, devices)).first->second;
  }

  Device& device_;
  std::mutex mutex_;
  std::map<int, Pool> pools_;
  std::map<std::pair<HostSettings, bool>, std::weak_ptr<Channel>> open_;
};

// A wrong pointer would end the process rather than raise an error.
void require_pinned(const Leaf& leaf) {
  for (int role = 0; role < kRoles; ++role) {
    if (!leaf.is_on_host(role)) continue;
    cudaPointerAttributes attributes;
    check(cudaPointerGetAttributes(&attributes, leaf.data[role]), "locate an array");
    if (attributes.type != cudaMemoryTypeHost) {
      throw std::runtime_error("XLA moved an array to the device, out of the host threads' reach");
    }
  }
}

int64_t accumulator_bytes(const Call& call) { return call.leaves.size() * sizeof(Accumulator); }
int64_t step_bytes(const Call& call) { return call.step_count * sizeof(StepScalars); }
int64_t leaf_scalar_bytes(const Call& call) { return call.leaves.size() * sizeof(LeafScalars); }

}  // namespace

HostResources::HostResources(Device& device, const Call& call, std::span<const Leaf> leaves,
                             HostSettings settings)
    : copies(std::ranges::any_of(leaves, [](const Leaf& x) { return !x.is_on_host(kGradient); })),
      channel(per_device<Channels>(device).open(settings, copies)),
      operands(accumulator_bytes(call) + step_bytes(call) + leaf_scalar_bytes(call), device) {}

HostUpdate::HostUpdate(Device& device, const Call& call, std::vector<Leaf> leaves,
                       std::shared_ptr<HostResources> resources, cudaStream_t stream)
    : device_(device), resources_(std::move(resources)) {
  for (const Leaf& leaf : leaves) require_pinned(leaf);
  resources_->operands.await_idle();  // in a loop, the last call's report may still read them
  char* const accumulators = resources_->operands.data();
  char* const steps = accumulators + accumulator_bytes(call);
  char* const scalars = steps + step_bytes(call);
  std::memset(accumulators, 0, accumulator_bytes(call));
  job_.pass = call.pass;
  job_.leaves = std::move(leaves);
  job_.operands = {reinterpret_cast<StepScalars*>(steps), reinterpret_cast<LeafScalars*>(scalars),
                   reinterpret_cast<Accumulator*>(accumulators), nullptr};
  const std::array<Copy, 2> numbers = {
      Copy{steps, call.operands.steps, step_bytes(call)},
      Copy{scalars, call.operands.scalars, leaf_scalar_bytes(call)}};
  if (!resources_->copies) queue_downloads(numbers, stream);
  ready_ = device.mark_for_host(stream);
  job_.await_operands = [this, numbers] {
    check(cudaSetDevice(device_.ordinal), "select the device");  // the feeder has no other
    ready_.await();
    if (!resources_->copies) return;
    device_.download(numbers);
    device_.mark_for_host(device_.to_host).await();
  };
  resources_->channel->submit(job_);
}

HostUpdate::~HostUpdate() {
  try {
    job_.tasks.wait();
  } catch (...) {
    device_.drain();  // join reports the error, unless another came first
  }
}

void HostUpdate::join(const Call& call, cudaStream_t stream) {
  {
    const ProfileRange range("jax_offload await updates");
    const Stopwatch stopwatch(kUpdateStallNanoseconds);
    job_.tasks.wait();
  }
  if (resources_->copies) device_.to_device.join_point().join(stream, Wait::kUploads);
  launch({Stage::kFinish}, job_.left_to_device(), call.operands, stream);
  report(call, job_.operands.accumulators, stream);
  resources_->operands.busy_until(device_.mark(stream));
}

}  // namespace jo::cuda
