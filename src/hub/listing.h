// The files of a commit, and the JSON documents that describe them.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <string_view>

namespace graft::hub {

struct Entry {
  int64_t size = 0;
  std::string git_sha1;
  std::string lfs_sha256;  // This is empty for a file that is not in Git LFS.
  std::string xet_hash;    // Graft only stores this, for huggingface_hub to read.

  // The content's hash, which names it in the cache.
  const std::string& blob() const { return lfs_sha256.empty() ? git_sha1 : lfs_sha256; }
};

using Listing = std::map<std::string, Entry>;

// Each parser returns nothing for a document of another form.
std::optional<std::string> parse_commit(std::string_view repo_info);
std::optional<Listing> parse_listing_page(std::string_view page);
std::optional<std::set<std::string>> parse_shard_names(std::string_view safetensors_index);

// These read and write huggingface_hub's trees/COMMIT.json.
std::optional<Listing> parse_stored_listing(std::string_view text);
std::string format_stored_listing(const Listing& listing);

// Whether the path and the hashes can name files in the cache.
bool is_sound(const std::string& path, const Entry& entry);

}  // namespace graft::hub
