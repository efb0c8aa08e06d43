#include "cpu/cores.h"

#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <numeric>
#include <thread>

#include "core/portable.h"

namespace jo {
namespace {

int tighter(int a, int b) { return a == 0 || b == 0 ? a + b : std::min(a, b); }

// No quota reads "max" in version 2 of control groups, and -1 in version 1.
int quota_in(const std::string& folder) {
  int64_t quota = 0, period = 0;
  if (!(std::ifstream(folder + "/cpu.max") >> quota >> period)) {
    std::ifstream(folder + "/cpu.cfs_quota_us") >> quota;
    std::ifstream(folder + "/cpu.cfs_period_us") >> period;
  }
  return quota > 0 && period > 0 ? static_cast<int>(ceil_div(quota, period)) : 0;
}

}  // namespace

std::vector<int> allowed_cores() {
  std::vector<int> cores;
#ifdef __linux__
  if (cpu_set_t mask; sched_getaffinity(getpid(), sizeof(mask), &mask) == 0) {
    for (int core = 0; core < CPU_SETSIZE; ++core) {
      if (CPU_ISSET(core, &mask)) cores.push_back(core);
    }
    return cores;
  }
#endif
  cores.resize(std::max(1u, std::thread::hardware_concurrency()));
  std::iota(cores.begin(), cores.end(), 0);
  return cores;
}

void bind_to_cores([[maybe_unused]] const std::vector<int>& cores) {
#ifdef __linux__
  cpu_set_t mask;
  CPU_ZERO(&mask);
  for (const int core : cores) CPU_SET(core, &mask);
  sched_setaffinity(0, sizeof(mask), &mask);
#endif
}

int quota_cores(const std::string& root) {
  int cores = 0;
  std::ifstream groups(root + "/proc/self/cgroup");
  for (std::string line; std::getline(groups, line);) {  // id:controllers:path
    const size_t first = line.find(':'), second = line.find(':', first + 1);
    if (second == std::string::npos) continue;
    const std::string mount = root + "/sys/fs/cgroup/" + line.substr(first + 1, second - first - 1);
    for (std::string path = line.substr(second + 1);; path.erase(path.rfind('/'))) {
      cores = tighter(cores, quota_in(mount + path));
      if (path.find('/') == std::string::npos) break;
    }
  }
  return cores;
}

int available_cores() {
  static const int quota = quota_cores();
  return tighter(allowed_cores().size(), quota);
}

}  // namespace jo
