// Turns what a user wrote for a model or an adapter into a local folder, downloading if need be.
#pragma once

#include <string>
#include <vector>

#include "base/error.h"
#include "base/files.h"

namespace graft::hub {

// The hub did not answer, or HF_HUB_OFFLINE is set, and the cache lacks what was asked for.
class Unreachable : public Error {
 public:
  using Error::Error;
};

struct ModelFolder {
  fs::path path;         // A folder, or a GGUF file.
  std::string name;      // "owner/name[/FILE.gguf]", "s3://bucket/folder", or an absolute local path
  std::string revision;  // The commit, or empty if the model is not from the hub.

  // Returns an address for this exact model. For a model from the hub, it includes the commit and works on any machine.
  std::string pinned() const;
  // For a model from the hub, returns "owner/name".
  std::string repository() const { return name.substr(0, name.find('/', name.find('/') + 1)); }
};

enum class ModelFiles { kAll, kWithoutWeights };

// Finds a model or an adapter. `source` is a folder, `hf://owner/name[@revision]`, `owner/name` or
// `s3://bucket/folder`; or a GGUF file, which on the hub is `hf://owner/name[@revision]/FILE.gguf`.
ModelFolder resolve_model(const std::string& source, ModelFiles files = ModelFiles::kAll);

// Lists names for a message: "a, b, c, d and 3 more".
std::string a_few(const std::vector<std::string>& names);

}  // namespace graft::hub
