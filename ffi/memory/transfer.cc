#include "memory/transfer.h"

#include <algorithm>

#include "core/range.h"
#include "cuda/kernels.h"

namespace jo::cuda {
namespace {

// The union of some ranges of addresses.
class Footprint {
 public:
  void add(const char* data, int64_t bytes) {
    uintptr_t begin = reinterpret_cast<uintptr_t>(data), end = begin + bytes;
    for (auto it = begins_.lower_bound(begin); it != begins_.end() && it->second <= end;) {
      begin = std::min(begin, it->second);
      end = std::max(end, it->first);
      bytes_ -= it->first - it->second;
      it = begins_.erase(it);
    }
    begins_[end] = begin;
    bytes_ += end - begin;
  }

  int64_t bytes() const { return bytes_; }

 private:
  std::map<uintptr_t, uintptr_t> begins_;  // by their ends
  int64_t bytes_ = 0;
};

std::mutex footprints_mutex;
auto& footprints = *new std::map<std::string, Footprint>;

void note_footprint(const Transfer& transfer) {
  std::lock_guard lock(footprints_mutex);
  Footprint& footprint = footprints[std::string(transfer.tag)];
  for (const Slice& slice : transfer.slices) {
    footprint.add(slice.stack, slice.rows * slice.layers * slice.bytes);
  }
}

struct PendingTransfer final : PendingOp {
  bool is_running() const override { return false; }

  // A copy can be dated back to the start only if its buffers were the same then.
  void take(const Slice& slice) {
    const auto found = std::ranges::find(awaited, slice);
    if (found == awaited.end()) refuse_moved_buffer();
    awaited.erase(found);
  }

  std::vector<Slice> awaited;
  Event ready;                          // the point in XLA's stream
  std::shared_ptr<BounceBuffer> index;  // to which it is copied
  Event index_known;
};

// The two halves of an exchange go chunk by chunk, so that the link works both ways at once.
class Exchanges {
 public:
  explicit Exchanges(Device& device) : device_(device) {}

  void store(const Transfer& one, int64_t index) {
    std::vector<Event> sent;
    for (const Copy& chunk : chunks(one, index)) {
      queue_downloads({&chunk, 1}, device_.layers_to_host);
      sent.push_back(device_.mark(device_.layers_to_host));
    }
    std::lock_guard lock(mutex_);
    sent_[one.slices[0].layer] = std::move(sent);
  }

  void fetch(const Transfer& one, int64_t index) {
    std::unique_lock lock(mutex_);
    const auto sent = sent_.extract(one.slices[0].layer);
    lock.unlock();
    if (sent.empty()) refuse_moved_buffer();
    for (size_t k = 0; const Copy& chunk : chunks(one, index)) {
      if (k < sent.mapped().size()) sent.mapped()[k++].hold(device_.layers_to_device);
      queue_uploads({&chunk, 1}, device_.layers_to_device);
    }
  }

 private:
#ifdef JO_SIMULATOR
  static constexpr int64_t kChunkBytes = 8 << 10;  // so that tests have several
#else
  static constexpr int64_t kChunkBytes = 16 << 20;
#endif

  static std::vector<Copy> chunks(const Transfer& one, int64_t index) {
    const std::vector<Copy> copies = one.copies(index);
    return copies.empty() ? copies : copies[0].chunks(kChunkBytes);
  }

  Device& device_;
  std::mutex mutex_;
  std::map<const void*, std::vector<Event>> sent_;  // by the buffer that they leave
};

void queue_copies(const Transfer& transfer, int64_t index, Device& device, SideStream& side) {
  const bool fetches = transfer.direction == Direction::kToDevice;
  if (!transfer.is_exchange) {
    return (fetches ? queue_uploads : queue_downloads)(transfer.copies(index), side);
  }
  Exchanges& exchanges = per_device<Exchanges>(device);
  for (Transfer one = transfer; const Slice& slice : transfer.slices) {
    one.slices = {slice};
    fetches ? exchanges.fetch(one, index) : exchanges.store(one, index);
  }
}

}  // namespace

TransferResources::TransferResources(const Transfer& transfer) {
  Device& device = Device::current();
  if (transfer.index) index = std::make_shared<BounceBuffer>(sizeof(int32_t), device);
}

void copy_start(const Transfer& transfer, const TransferResources& resources, AbortGuard& guard,
                cudaStream_t stream) {
  Device& device = Device::current();
  const auto pending = std::make_shared<PendingTransfer>();
  pending->awaited = transfer.slices;
  pending->ready = device.mark(stream);
  if (transfer.index) {
    // On XLA's stream, since XLA may reuse the index's buffer and recompute it for copy_done.
    BounceBuffer& index = *(pending->index = resources.index);
    copy_word(transfer.index, reinterpret_cast<int32_t*>(index.data()), stream);
    pending->index_known = device.mark(stream);
    index.busy_until(device.mark(stream));
  }
  guard.add(transfer.token, pending);
}

void copy_done(const Transfer& transfer, cudaStream_t stream) {
  const bool fetches = transfer.direction == Direction::kToDevice;
  const ProfileRange range(fetches ? "jax_offload fetch" : "jax_offload store");
  const auto pending = PendingOps::current().find<PendingTransfer>(transfer.token);
  for (const Slice& slice : transfer.slices) pending->take(slice);
  if (pending->awaited.empty()) PendingOps::current().remove(transfer.token);

  int64_t index = transfer.fixed_index;
  if (pending->index) {
    pending->index_known.await();
    index = *reinterpret_cast<const int32_t*>(pending->index->data());
  }
  Device& device = Device::current();
  SideStream& side = fetches ? device.layers_to_device : device.layers_to_host;
  pending->ready.hold(side);
  queue_copies(transfer, index, device, side);
  side.join_point().join(stream, fetches ? Wait::kFetch : Wait::kStore);
  if (!fetches && !transfer.tag.empty()) note_footprint(transfer);
}

std::map<std::string, int64_t> borrowed_bytes() {
  std::lock_guard lock(footprints_mutex);
  std::map<std::string, int64_t> bytes;
  for (const auto& [tag, footprint] : footprints) bytes[tag] = footprint.bytes();
  return bytes;
}

}  // namespace jo::cuda
