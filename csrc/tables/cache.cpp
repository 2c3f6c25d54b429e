// The kernels of the cache. Compiled once for each instruction set, with FORERUN_ISA as its name.
#include "kernels/attention.h"

namespace forerun::tables::FORERUN_ISA {

extern const CacheKernels cache = {
    .write_slot = write_slot,
    .copy_slot = copy_slot,
    .attend = attend,
    .close = close,
    .index = index_tile,
};

}  // namespace forerun::tables::FORERUN_ISA
