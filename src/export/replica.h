// The models that an export is compared with, and the export itself, in a form that Graft can run.
#pragma once

#include "export/source.h"
#include "model/adapters/merging.h"

namespace graft::exporting {

struct Replica {
  model::Decoder decoder;
  model::Adapter adapter;
  // A projection's weight may be a placeholder, to be computed for each product, so that the whole model is never in
  // memory. The key is the placeholder's data.
  std::map<const void*, std::function<Tensor()>> deferred;
};

// The base as the adapter was trained against it. Any new tokens have the rows that training starts them with.
Replica untuned_replica(const Source& source);

// Returns the same base with another adapter applied.
Replica adapted_replica(const Source& source, const formats::PeftAdapter& adapter);

Replica merged_replica(const model::MergedModel& merged);

}  // namespace graft::exporting
