#pragma once

#include <stdexcept>

namespace forerun {

// Every shape, index and page from outside passes through this before a kernel sees it.
inline void require(bool holds, const char* rule) {
  if (!holds) throw std::invalid_argument(rule);
}

}  // namespace forerun
