#include "fused/async_update.h"

#include <cmath>
#include <optional>

#include "core/range.h"
#include "cuda/kernels.h"
#include "fused/ring.h"

namespace jo::cuda {
namespace {

struct Shares {
  std::vector<Leaf> for_gpu, for_workers;
};

Shares shares_of(const Call& call, const Transport& transport) {
  Shares shares{call.leaves, {}};
  for (Leaf& leaf : shares.for_gpu) {
    const int64_t share = std::llround(double{transport.cpu_share} * leaf.blocks.end);
    if (!Pipeline::can_take(leaf) || share == 0) continue;
    shares.for_workers.push_back(leaf);
    shares.for_workers.back().blocks.begin = leaf.blocks.end -= share;
  }
  return shares;
}

bool takes_the_ring(const Leaf& leaf, const Transport& transport) {
  return transport.ring && leaf.on_host &&
         leaf.blocks.size() >= transport.least_for_ring * transport.slices;
}

class AsyncUpdate final : public PendingOp {
 public:
  AsyncUpdate(Device& device, Call call, const Transport& transport,
              const UpdateResources& resources, cudaStream_t stream)
      : device_(device), call_(std::move(call)), ring_(resources.ring) {
    auto [for_gpu, for_workers] = shares_of(call_, transport);
    const Event ready = device.mark(stream);
    ready.hold(device.update);
    if (transport.ring) ready.hold(device.to_device);
    inject_delay(device.update);
    clear_accumulators(call_, device.update);
    for (int slice = 0; slice < transport.slices; ++slice) queue_slice(for_gpu, slice, transport);
    // Zero-copy work and the ring's end on different streams.
    if (transport.ring) device.order(device.update, device.to_host);
    done_ = (transport.ring ? device.to_host : device.update).join_point();
    if (!for_workers.empty()) {
      host_.emplace(device, call_, std::move(for_workers), resources.host, stream);
    }
  }

  void join(cudaStream_t stream) {
    if (std::exchange(joined_, true)) return;
    done_.join(stream, Wait::kUpdate);
    if (host_) return host_->join(call_, stream);
    report(call_, nullptr, stream);
  }

  // The parameters of a slice are ready before its state is back on the host.
  void take_next_slice(std::span<void* const> copies, cudaStream_t stream) {
    const JoinPoint& updated = slices_.at(next_slice_);
    if (host_) join(stream);
    updated.join(stream, Wait::kSlice);
    for (size_t i = 0; i < copies.size(); ++i) {
      const Leaf& leaf = call_.leaves.at(i);
      const int64_t bytes = leaf.bytes(kResult, leaf.blocks).size() / slices_.size();
      check(cudaMemcpyAsync(copies[i], leaf.data[kResult] + next_slice_ * bytes, bytes,
                            cudaMemcpyDeviceToDevice, stream),
            "copy a layer");
    }
    ++next_slice_;
  }

  void require_held(const Addresses& held, int first_role, int end_role) const {
    for (const Leaf& leaf : call_.leaves) {
      for (int role = first_role; leaf.step == 0 && role < end_role; ++role) {
        if (leaf.has(role)) require_held(held, leaf.data[role]);
      }
    }
    require_held(held, call_.operands.stats);
  }

  void require_all_held(const Addresses& held) const {
    require_held(held, kGradient, kRoles);
    require_held(held, call_.operands.steps);
    require_held(held, call_.operands.scalars);
  }

  bool is_running() const override { return true; }

 private:
  static void require_held(const Addresses& held, const void* buffer) {
    if (!held.contains(buffer)) refuse_moved_buffer();
  }

  void queue_slice(const std::vector<Leaf>& leaves, int slice, const Transport& transport) {
    std::vector<Leaf> zero_copy;
    for (Leaf leaf : leaves) {
      const auto boundary = [&](int k) {
        return at_most(ceil_div(ceil_div(leaf.positions() * k, transport.slices), kBlock),
                       leaf.blocks.end);
      };
      const bool by_ring = takes_the_ring(leaf, transport);
      leaf.blocks = {boundary(slice), boundary(slice + 1)};
      if (by_ring) {
        ring_->launch(call_.pass, leaf, call_.operands);
      } else {
        zero_copy.push_back(leaf);
      }
    }
    launch(call_.pass, zero_copy, call_.operands, device_.update, transport.pcie_grid);
    if (transport.slices > 1) slices_.push_back(device_.update.join_point());
  }

  Device& device_;
  const Call call_;
  Ring* const ring_;
  JoinPoint done_;
  std::vector<JoinPoint> slices_;
  size_t next_slice_ = 0;
  std::optional<HostUpdate> host_;
  bool joined_ = false;
};

}  // namespace

UpdateResources::UpdateResources(const Call& call, const Transport& transport) {
  Device& device = Device::current();
  const auto [for_gpu, for_workers] = shares_of(call, transport);
  for (const Leaf& leaf : for_gpu) {
    if (!ring && takes_the_ring(leaf, transport)) ring = &per_device<Ring>(device);
  }
  if (for_workers.empty()) return;
  host = std::make_shared<HostResources>(device, call, for_workers, transport.host);
}

void run(const Call& call, cudaStream_t stream) {
  const ProfileRange range("jax_offload run");
  cudaStreamCaptureStatus capture;
  check(cudaStreamIsCapturing(stream, &capture), "inspect the stream");
  if (capture == cudaStreamCaptureStatusActive) ++counters[kLaunchesCaptured];
  clear_accumulators(call, stream);
  launch(call.pass, call.leaves, call.operands, stream);
  report(call, nullptr, stream);
}

void start(Call call, const Transport& transport, const UpdateResources& resources,
           AbortGuard& guard, cudaStream_t stream) {
  const ProfileRange range("jax_offload start");
  const void* const token = call.operands.accumulators;
  guard.add(token, std::make_shared<AsyncUpdate>(Device::current(), std::move(call), transport,
                                                 resources, stream));
}

void wait(const void* token, const Addresses& held, cudaStream_t stream) {
  const ProfileRange range("jax_offload wait");
  const auto update = PendingOps::current().find<AsyncUpdate>(token);
  PendingOps::current().remove(token);
  update->require_all_held(held);
  update->join(stream);
}

void take_next_slice(const void* token, const Addresses& held, std::span<void* const> slices,
                     cudaStream_t stream) {
  const auto update = PendingOps::current().find<AsyncUpdate>(token);
  update->require_held(held, kResult, kResult + 1);
  update->take_next_slice(slices, stream);
}

}  // namespace jo::cuda
