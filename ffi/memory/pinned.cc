#include "memory/pinned.h"

#include <linux/mempolicy.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstring>

#include "core/faults.h"
#include "core/portable.h"
#include "cpu/pool.h"
#include "cuda/device.h"

namespace jo::cuda {
namespace {

constexpr int64_t kHugePage = 2 << 20;
constexpr size_t kLogLength = 64;

// Never destroyed: JAX frees arrays after static destructors have run.
struct PinnedRegistry {
  std::mutex mutex;
  PinnedUsage usage;
  Worker free_thread;
  pid_t process = getpid();
};

PinnedRegistry& registry() {
  static PinnedRegistry& registry = *new PinnedRegistry;
  return registry;
}

int64_t whole_pages(int64_t bytes) { return round_up(bytes, getpagesize()); }

// A hint for mmap, far from where Linux maps by itself. A copy in a CUDA graph is tied to the
// registration of its memory, and XLA updates a graph only when an address changes. So if a new
// array took the address of a freed one, a program that copies it would crash in the driver.
void* unused_address(int64_t bytes) {
  constexpr uint64_t kFirst = uint64_t{32} << 40, kRange = uint64_t{48} << 40;
  static std::atomic<uint64_t> used;
  return reinterpret_cast<void*>(kFirst + used.fetch_add(bytes) % kRange);
}

// Maps with slack and trims it, since only aligned ranges can get huge pages.
char* map_aligned(int64_t bytes) {
  const int64_t slack = bytes >= kHugePage ? kHugePage : 0;
  void* mapped = mmap(unused_address(bytes + slack), bytes + slack, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapped == MAP_FAILED) {
    throw std::runtime_error("no host memory for " + std::to_string(bytes) + " more bytes");
  }
  char* const start = static_cast<char*>(mapped);
  const int64_t head = slack ? -reinterpret_cast<uintptr_t>(start) % kHugePage : 0;
  if (head > 0) munmap(start, head);
  if (slack > head) munmap(start + head + bytes, slack - head);
  return start + head;
}

// Where a device's pages go.
class NearPages {
 public:
  explicit NearPages(const Locality& locality) : node_(locality.node), threads_(locality) {}

  static NearPages& of(int device) {
    return per_ordinal<NearPages>(device,
                                  [&] { return new NearPages(locality_of_device(device, 1)); });
  }

  // Containers often forbid mbind, and a page then goes to the node of the thread that first
  // touches it. The driver would fault the pages in too, but on one thread.
  void place(char* data, int64_t bytes) {
    if (node_ >= 0 && node_ < 63) {
      const unsigned long mask = 1ul << node_;
      syscall(SYS_mbind, data, bytes, MPOL_PREFERRED, &mask, 64, 0);
    }
    if (bytes < 2 * kHugePage) return;
    const std::vector<Worker*> workers = threads_.helpers(0);
    const int64_t share = round_up(ceil_div(bytes, workers.size()), kHugePage),
                  page = getpagesize();
    TaskGroup group;
    for (int64_t begin = 0; begin < bytes; begin += share) {
      group.submit(*workers[begin / share], [=] {
        for (int64_t at = begin; at < std::min(begin + share, bytes); at += page) data[at] = 0;
      });
    }
    group.wait();
  }

 private:
  const int node_;
  Pool threads_;
};

// On WSL2 the device would see registered memory at another address, and XLA hands kernels the
// host's.
bool can_register(int device) {
  int same_address;
  check(cudaDeviceGetAttribute(&same_address, cudaDevAttrCanUseHostPointerForRegisteredMem, device),
        "inspect the device");
  return same_address && !faults.cannot_register;
}

std::string pinning(int64_t bytes) {
  return "pin " + std::to_string(bytes) + " bytes of host memory";
}

char* map_and_register(int64_t bytes, int device) {
  char* const data = map_aligned(bytes);
  try {
    madvise(data, bytes, MADV_HUGEPAGE);
    // A forked data loader would otherwise be given a copy of every pinned page.
    madvise(data, bytes, MADV_DONTFORK);
    NearPages::of(device).place(data, bytes);
    check(cudaHostRegister(data, bytes, cudaHostRegisterPortable | cudaHostRegisterMapped),
          pinning(bytes).c_str());
  } catch (...) {
    munmap(data, bytes);
    throw;
  }
  return data;
}

char* allocate(int64_t bytes) {
  void* data;
  check(cudaHostAlloc(&data, bytes, cudaHostAllocPortable | cudaHostAllocMapped),
        pinning(bytes).c_str());
  return static_cast<char*>(std::memset(data, 0, bytes));
}

// This fails only when the process is ending or the context is lost; the pages then stay.
bool release(char* data, int64_t bytes, int device, bool registered) {
  if (cudaSetDevice(device) != cudaSuccess) return false;
  // Some versions of JAX let go of an imported array once its step is queued. Synchronising the
  // whole device would break any capture of a command buffer that another thread has begun.
  for (Device* used : Device::all()) {
    if (used->ordinal == device) used->drain();
  }
  if (!registered) return cudaFreeHost(data) == cudaSuccess;
  return cudaHostUnregister(data) == cudaSuccess && munmap(data, bytes) == 0;
}

}  // namespace

Pinned::Pinned(int64_t bytes, int device, std::string tag)
    : bytes_(bytes), device_(device), tag_(std::move(tag)), registered_(can_register(device)) {
  const auto start = std::chrono::steady_clock::now();
  const OnDevice scope(device);
  data_ = registered_ ? map_and_register(whole_pages(bytes), device) : allocate(whole_pages(bytes));

  std::lock_guard lock(registry().mutex);
  PinnedUsage& all = registry().usage;
  PinnedUsage::Usage& usage = all.by_tag[tag_];
  usage.peak = std::max(usage.peak, usage.current += bytes);
  const std::chrono::duration<double> took = std::chrono::steady_clock::now() - start;
  all.recent.push_back({tag_, bytes, took.count()});
  if (all.recent.size() > kLogLength) all.recent.pop_front();
}

Pinned::~Pinned() {
  // A forked child has neither the pages nor the thread.
  if (getpid() != registry().process) return;
  registry().free_thread.submit(
      [data = data_, bytes = bytes_, device = device_, tag = tag_, registered = registered_] {
        if (!release(data, whole_pages(bytes), device, registered)) return;
        std::lock_guard lock(registry().mutex);
        registry().usage.by_tag[tag].current -= bytes;
      });
}

PinnedUsage pinned_usage() {
  TaskGroup frees;
  if (getpid() == registry().process) frees.submit(registry().free_thread, [] {});
  frees.wait();
  std::lock_guard lock(registry().mutex);
  return registry().usage;
}

}  // namespace jo::cuda
