// The trained parameters, in the flat layout that the optimiser and the all-reduces use.
#pragma once

#include "formats/safetensors.h"
#include "model/layers/decoder.h"

namespace graft::train {

// This rank's trained parameters and their gradients, as views of two flat f32 buffers.
class FlatParameters {
 public:
  FlatParameters(std::vector<model::Parameter> parameters, const ops::Backend& backend, parallel::Groups groups);

  // Each buffer's size is a multiple of the number of data-parallel ranks.
  const Tensor& weights() const { return weights_; }
  const Tensor& gradients() const { return gradients_; }
  int64_t decaying_values() const { return decaying_values_; }  // These come first in a buffer.
  int64_t size() const { return offsets_.back(); }

  // Starts the data-parallel all-reduces of the buckets of gradients that lie in `block` and later blocks.
  void start_all_reduces(int64_t block);
  // All-reduces the other buckets, and then the partial gradients over the tensor-parallel ranks. The gradients are
  // then the whole step's.
  void finish_all_reduces();

  // These two measure the whole model, and all ranks must call them. Each returns a double [1], on the device.
  Tensor norm(const Tensor& flat) const;
  Tensor zeros(const Tensor& flat) const;

  // Returns a buffer's values under `prefix` + each parameter's name, as whole tensors: a form that depends neither on
  // the buffers' layout nor on the ranks'. `flat` is a whole buffer, or this data-parallel rank's equal part of one.
  // All ranks must compute the same tensors in the same order.
  std::vector<formats::PlannedTensor> by_name(const Tensor& flat, const std::string& prefix = "") const;
  // The reverse of by_name. `saved` are the tensors of the file at `place`.
  void fill(const Tensor& flat, formats::NamedTensors saved, const fs::path& place,
            const std::string& prefix = "") const;

 private:
  // Adjacent parameters that are all-reduced together.
  struct Bucket {
    int64_t begin, end;
    int64_t block;  // The first block that has a parameter in it.
    bool sharded, partial;
  };

  template <class Measure>
  Tensor total(const Tensor& flat, const Measure& measure) const;
  std::pair<Tensor, Tensor> common_values(const Tensor& flat, size_t index, const Tensor& parameter) const;

  const ops::Backend& backend_;
  parallel::Groups groups_;
  std::vector<model::Parameter> parameters_;
  std::vector<int64_t> offsets_ = {0};
  int64_t decaying_values_ = 0;
  Tensor weights_, gradients_;
  std::vector<Bucket> buckets_;  // In the order in which the backward pass completes them.
  std::vector<parallel::Group::Wait> waits_;
};

}  // namespace graft::train
