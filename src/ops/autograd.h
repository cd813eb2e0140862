// All that the engine needs of autograd. Its headers are slow to compile, so only autograd.cpp includes them.
#pragma once

#include <memory>

#include "ops/backend.h"

namespace graft::ops {

// Takes the output's gradient, and returns one for each input, in order. It may be undefined if the input needs none.
using Backward = std::function<std::vector<Tensor>(const Tensor& d_output)>;

// Returns `output` as a function of `inputs`, which may be undefined. What `backward` captures lives as long as the
// graph does, so it must capture data_of(tensor), never a tensor in the graph.
Tensor differentiable(const Tensor& output, const std::vector<Tensor>& inputs, Backward backward);

// The two ends of a piece of graph. Unlike a leaf and a root, they hold none of the memory of the tensor that passes.

// An Inlet is where a value enters a graph, and where its gradient collects.
class Inlet {
 public:
  Tensor attach(const Tensor& value, const Backend& backend);
  Tensor take_gradient() { return gradient_ ? std::exchange(*gradient_, {}) : Tensor(); }  // Undefined if none came.

 private:
  std::shared_ptr<Tensor> gradient_;
};

// An Outlet is where a value leaves a graph, and where its gradient enters.
class Outlet {
 public:
  Tensor detach(const Tensor& value);
  bool needs_gradient() const { return root_.defined(); }
  // Runs the graph backward, if it has anything to train, and frees it.
  void backward(Tensor gradient);

 private:
  Tensor root_;
  std::shared_ptr<Tensor> gradient_;
};

}  // namespace graft::ops
