// The models that a request can name: the base and the adapters.
#pragma once

#include <mutex>

#include "server/server.h"

namespace graft::server {

// Each request holds its own copy, so unloading or replacing an adapter never disturbs a request under way.
struct ServedModel {
  std::string name;
  std::string root;
  int64_t created = 0;  // Unix time.
  int64_t vocabulary = 0;
  std::shared_ptr<const Text> text;
  std::shared_ptr<const infer::AdapterVersion> adapter;  // Null for the base.
};

// The base model and the loaded adapters. It is safe to use from many threads, and throws ApiError or InputError.
class Models {
 public:
  Models(const Settings& settings, const infer::Engine& engine);

  const ServedModel& base() const { return base_; }
  // An empty name means the default model.
  ServedModel find(const std::string& name) const;
  // Returns the body of /v1/models. The default model comes first, since many clients take the first.
  Json list() const;

  // Loads an adapter, and returns a warning about it if there is one. If it throws, any adapter of that name stays.
  std::optional<std::string> add(const std::string& name, const fs::path& folder, bool may_replace);
  void remove(const std::string& name);

 private:
  bool names_base(const std::string& name) const;
  std::shared_ptr<const Text> text_of(const fs::path& folder);

  const Settings& settings_;
  const infer::Engine& engine_;
  const ServedModel base_;

  // Serialises add() and remove(). It is held while files are read, so requests never take it.
  std::mutex changing_;
  // Adapters with identical tokenizer and config files share one Text. The key is those files' checksum.
  std::map<uint64_t, std::weak_ptr<const Text>> texts_;

  // Guards reads of `adapters_`. Changing that takes both mutexes.
  mutable std::mutex mutex_;
  std::vector<ServedModel> adapters_;
};

}  // namespace graft::server
