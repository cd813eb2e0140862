// What the layers share during one forward pass over a batch.
#pragma once

#include <list>
#include <map>

#include "model/batch.h"
#include "model/config.h"

namespace graft::model {

// These return their argument itself if `rows` are all of its rows, or if it is undefined.
Tensor rows_of(const Tensor& x, ops::Range rows);
ops::Activation rows_of(const ops::Activation& x, ops::Range rows);

// Returns factor * x, which is computed again in the backward pass.
ops::Activation multiplied(const ops::Activation& x, double factor);

// A Pass also describes the rows of the activations that go with it: their adapters and their dropout seeds. They are
// the batch's tokens at first, and only its outputs towards the end.
class Pass {
 public:
  struct Run {
    const Adapter* adapter;
    ops::Range rows;
  };

  // The rows are the batch's tokens.
  Pass(const Config& config, const ops::Backend& backend, const parallel::Group& group, const Batch& batch);
  // The same pass, for rows that are the batch's outputs.
  Pass over_outputs() const;
  // The same pass, for `count` rows that all use one adapter.
  Pass over(const Adapter& adapter, int64_t count, Tensor seeds = {}) const;

  bool is_decoding() const { return !batch.cache.empty(); }
  // The cosines and sines of the batch's tokens. Each RoPE's are computed once.
  const Tensor& rope_table(const Rope& rope) const;
  // The dropout of the module at `path`, for some rows or for all. It is off if the batch has no seeds.
  ops::Dropout dropout(std::string_view path, float probability, std::optional<ops::Range> rows = {}) const;

  // Lets later stages borrow `value`, a matrix, by name. Returns `carrier`, which the stage must go on with: when the
  // backward pass reaches it, `value` gets the sum of the borrowers' gradients.
  Tensor lend(const std::string& name, const Tensor& value, const Tensor& carrier) const;
  // Returns some columns of what an earlier stage has lent. If this pass's rows are the batch's outputs, so are the
  // result's.
  Tensor borrow(const std::string& name, ops::Range columns) const;

  // Runs a row-wise module that some adapters may change. It calls compute(adapter, rows) for each run whose adapter
  // `changes` the module, and once with no_adapter() for each stretch of rows in between, and joins the results. So
  // when no adapter changes it, or when there is only one, the whole batch takes one call.
  template <class Changes, class Compute>
  ops::Activation by_adapter(const Changes& changes, const Compute& compute) const {
    if (runs.size() == 1) return compute(*runs[0].adapter, runs[0].rows);
    const std::vector<Run> distinct = distinct_runs(changes);
    if (distinct.size() == 1) return compute(*distinct[0].adapter, distinct[0].rows);
    std::vector<Tensor> results;
    results.reserve(distinct.size());
    for (const Run& run : distinct) results.push_back(ops::Activation(compute(*run.adapter, run.rows)).value);
    return at::cat(results);
  }
  // The runs on which by_adapter calls `compute`, when there are several adapters.
  std::vector<Run> distinct_runs(const std::function<bool(const Adapter&)>& changes) const;

  const Config& config;
  const ops::Backend& backend;
  const parallel::Group& group;  // The ranks that each hold a shard of the model.
  const Batch& batch;
  std::vector<Run> runs;  // One for each of Batch::adapters. Some may have no rows.
  Tensor dropout_seeds;

 private:
  struct Loan {
    Tensor value, gradient;
  };

  bool rows_are_outputs_ = false;
  std::shared_ptr<std::map<std::string, Loan>> loans_;
  std::shared_ptr<std::list<std::pair<Rope, Tensor>>> rope_tables_;
};

}  // namespace graft::model
