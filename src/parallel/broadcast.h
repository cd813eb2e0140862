#pragma once

#include <ATen/ops/from_blob.h>
#include <ATen/ops/tensor.h>

#include "base/json.h"
#include "parallel/group.h"

namespace graft::parallel {

// Returns rank 0's `message` on every rank. It broadcasts by all-reduce: the other ranks contribute zeros. The size
// goes first, and then the bytes.
inline Json broadcast(const Group& group, Json message) {
  if (group.size() == 1) return message;
  std::vector<uint8_t> bytes = group.rank() == 0 ? Json::to_cbor(message) : std::vector<uint8_t>();
  const at::Tensor size = at::tensor(std::ssize(bytes));
  group.all_reduce(size);
  bytes.resize(size.item<int64_t>());
  group.all_reduce(at::from_blob(bytes.data(), {std::ssize(bytes)}, at::kByte));
  return group.rank() == 0 ? std::move(message) : Json::from_cbor(bytes);
}

}  // namespace graft::parallel
