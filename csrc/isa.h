// Which of the built instruction sets this CPU can run.
#pragma once

#include <string>
#include <vector>

#include "kernels.h"

namespace forerun {

// Fastest first; the last is always `portable`.
const std::vector<const Kernels*>& usable_kernels();
const Kernels& kernels_named(const std::string& name);

}  // namespace forerun
