// One repository in the Hugging Face cache:
//   models--OWNER--NAME/blobs/HASH               contents
//   models--OWNER--NAME/snapshots/COMMIT/PATH    links to them
//   models--OWNER--NAME/refs/BRANCH              a commit
//   models--OWNER--NAME/trees/COMMIT.json        every file of a commit, fetched or not
//   .locks/models--OWNER--NAME/HASH.lock         held while a blob is written
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "base/files.h"
#include "hub/address.h"
#include "hub/listing.h"

namespace graft::hub {

class RepoCache {
 public:
  RepoCache(const fs::path& root, const Address& address);

  std::optional<std::string> commit_of(const std::string& revision) const;
  std::optional<Listing> listing(const std::string& commit) const;
  // These two only spare later requests, so they silently do nothing in a read-only cache.
  void remember_commit(const std::string& revision, const std::string& commit) const;
  void remember_listing(const std::string& commit, const Listing& listing) const;

  fs::path snapshot(const std::string& commit) const { return folder_ / "snapshots" / commit; }
  std::vector<std::string> paths_in_snapshot(const std::string& commit) const;
  bool has_file(const std::string& commit, const std::string& path, const Entry& entry) const;
  bool has_blob(const Entry& entry) const;

  // Puts a file in a snapshot. If the blob is missing, `write_blob` is called to create it while its lock is held.
  void add(const std::string& commit, const std::string& path, const Entry& entry,
           const std::function<void(const fs::path&)>& write_blob) const;

 private:
  fs::path blob(const Entry& entry) const { return folder_ / "blobs" / entry.blob(); }

  fs::path folder_;
  fs::path locks_;
};

}  // namespace graft::hub
