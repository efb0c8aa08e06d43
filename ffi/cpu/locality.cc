#include "cpu/locality.h"

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <set>

#include "cpu/cores.h"

namespace jo {
namespace {

std::ifstream pci_file(const std::string& root, std::string bus, const char* name) {
  std::ranges::transform(bus, bus.begin(), [](unsigned char c) { return std::tolower(c); });
  return std::ifstream(root + "/sys/bus/pci/devices/" + bus + "/" + name);
}

int node_of(const std::string& root, const std::string& bus) {
  int node;
  return pci_file(root, bus, "numa_node") >> node ? node : -1;
}

// From a list such as 0-15,32-47.
std::set<int> read_cores(std::ifstream file) {
  std::set<int> cores;
  for (int first; file >> first; file.ignore()) {
    int last = first;
    if (file.peek() == '-') file.ignore() >> last;
    while (first <= last) cores.insert(first++);
  }
  return cores;
}

// In a container the driver lists only the GPUs that the container was given.
std::vector<int> nodes_of_gpus(const std::string& root) {
  std::vector<int> nodes;
  std::error_code no_driver;
  for (const auto& gpu :
       std::filesystem::directory_iterator(root + "/proc/driver/nvidia/gpus", no_driver)) {
    nodes.push_back(node_of(root, gpu.path().filename()));
  }
  return nodes;
}

}  // namespace

Locality locality_of(const std::string& bus, int devices, const std::vector<int>& allowed,
                     const std::string& root) {
  Locality found{.node = node_of(root, bus)};
  const std::vector<int> nodes = nodes_of_gpus(root);
  const int in_use = std::max(1, std::min<int>(devices, nodes.size()));
  const std::set<int> near = read_cores(pci_file(root, bus, "local_cpulist"));
  std::ranges::copy_if(allowed, std::back_inserter(found.cores),
                       [&](int core) { return near.contains(core); });
  if (found.cores.empty()) {
    found.cores = allowed;
    found.threads = std::ssize(allowed) / in_use;
  } else {
    // A launcher may have divided the node's cores already.
    const int neighbours = std::clamp<int>(std::ranges::count(nodes, found.node), 1, in_use);
    found.threads = std::min(std::ssize(found.cores), std::ssize(near) / neighbours);
  }
  if (const int quota = quota_cores(root)) found.threads = std::min(found.threads, quota / in_use);
  found.threads = std::max(found.threads, 1);
  return found;
}

}  // namespace jo
