// Random matrices whose values depend only on a key and on their place, and so not on the threads or the ranks.
#pragma once

#include "ops/tensor.h"

namespace graft::model {

Tensor uniform_matrix(int64_t rows, int64_t columns, uint64_t key);  // The values lie in [0, 1).
Tensor normal_matrix(int64_t rows, int64_t columns, uint64_t key);

}  // namespace graft::model
