// How many threads this process can really run at once.
#pragma once

#include <string>
#include <vector>

namespace jo {

// The tightest CPU quota on this process's control groups, in cores, rounded up; 0 without one.
// `root` stands before /proc and /sys.
int quota_cores(const std::string& root = "");

// Those in the process's affinity mask.
std::vector<int> allowed_cores();

// Keeps the calling thread on these cores, where the system allows that.
void bind_to_cores(const std::vector<int>& cores);

// The smaller of the affinity mask and the quota. OMP_NUM_THREADS is not asked: launchers set it
// to 1 for reasons that do not concern this pool.
int available_cores();

}  // namespace jo
