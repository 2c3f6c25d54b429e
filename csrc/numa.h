// Where a thread runs and where memory lies. Each call is a wish: a system that refuses costs only speed.
#pragma once

#include <cstddef>
#include <span>
#include <vector>

namespace forerun {

// Lets this thread run only on these logical CPUs, and says whether the system agreed. macOS never does.
// On Windows a CPU's number is 64 * group + index, and a thread keeps to the first CPU's processor group.
bool pin_this_thread(std::span<const int> cpus);

// The CPUs that this thread may run on; empty where the system does not say.
std::vector<int> this_threads_cpus();

// Tells macOS and Windows that a user waits for this thread, which keeps it off the efficiency cores.
void prefer_fast_cores();

// On Linux, the untouched pages wholly within this range will come from a NUMA node, unless that is full.
// Each range becomes a mapping of its own, and a process may have 65,530, so bind large blocks.
// Windows takes the node when memory is allocated.
void bind_to_node(void* data, size_t bytes, int node);

}  // namespace forerun
