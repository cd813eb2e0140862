// The models that a request can name: the base and the adapters.
#pragma once

#include <mutex>

#include "server/server.h"

namespace graft::server {

// A request holds a copy, so unloading or replacing an adapter never disturbs it.
struct ServedModel {
  std::string name;
  std::string root;
  int64_t created = 0;  // Unix time.
  int64_t vocabulary = 0;
  std::shared_ptr<const Text> text;
  std::shared_ptr<const infer::AdapterVersion> adapter;  // Null for the base.
};

// Safe to use from many threads. Every refusal is an ApiError or an InputError.
class Models {
 public:
  Models(const Settings& settings, const infer::Engine& engine);

  const ServedModel& base() const { return base_; }
  // The empty name is the default model's.
  ServedModel find(const std::string& name) const;
  // As /v1/models gives it. The default model comes first, since many clients take the first.
  Json list() const;

  // Returns a warning, if there is one. If it throws, the adapter that had the name stays.
  std::optional<std::string> add(const std::string& name, const fs::path& folder, bool may_replace);
  void remove(const std::string& name);

 private:
  bool names_base(const std::string& name) const;
  std::shared_ptr<const Text> text_of(const fs::path& folder);

  const Settings& settings_;
  const infer::Engine& engine_;
  const ServedModel base_;

  std::mutex changing_;                                  // Held while files are read, which requests don't wait for.
  std::map<uint64_t, std::weak_ptr<const Text>> texts_;  // By their files' checksum.

  mutable std::mutex mutex_;  // `adapters_` changes under both.
  std::vector<ServedModel> adapters_;
};

}  // namespace graft::server
