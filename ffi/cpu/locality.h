// Which of the machine's cores and memory are near a GPU, and how many of those cores are its
// share.
#pragma once

#include <string>
#include <vector>

namespace jo {

struct Locality {
  int node;                // NUMA node, or -1 if the machine does not say
  std::vector<int> cores;  // the allowed ones on that node, or all allowed ones if there are none
  int threads;
};

// `bus` is the GPU's PCI address. A program on so many `devices` is taken to use as many of this
// machine's GPUs, in one process or in several, so ranks need not talk to share the cores.
// `root` stands before /proc and /sys.
Locality locality_of(const std::string& bus, int devices, const std::vector<int>& allowed,
                     const std::string& root = "");

}  // namespace jo
