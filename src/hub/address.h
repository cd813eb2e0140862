// Addresses on the hub. Any text that becomes part of a path in the cache must pass one of the checks here.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace graft::hub {

inline constexpr std::string_view kScheme = "hf://";
inline constexpr std::string_view kS3Scheme = "s3://";

enum class RepoKind { kModel, kDataset };

struct Address {
  RepoKind kind = RepoKind::kModel;
  std::string name;  // "owner/name", or "bucket/folder"
  std::string revision = "main";
  std::string path;  // A path or a glob inside a data set, or a model's GGUF file.
  std::string_view scheme = kScheme;

  std::string_view kind_in_urls() const { return kind == RepoKind::kModel ? "models" : "datasets"; }
  std::string uri() const;  // Returns the repository's address, for messages.
};

// Parses `owner/name[@revision]`, followed by `[/path]` for a data set or `[/FILE.gguf]` for a model. Returns nothing
// for any other text.
std::optional<Address> parse_address(std::string_view text, RepoKind kind);

std::vector<std::string_view> components(std::string_view path);
// Whether the path is relative, and stays inside any folder that it is joined to.
bool is_contained_path(std::string_view path);
bool is_sha1(std::string_view text);
bool is_sha256(std::string_view text);

}  // namespace graft::hub
