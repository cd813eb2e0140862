#include "hub/address.h"

#include <fmt/format.h>

#include <algorithm>
#include <cctype>

namespace graft::hub {
namespace {

bool is_hex(std::string_view text) { return text.find_first_not_of("0123456789abcdef") == std::string_view::npos; }

// Checks an owner or a name by the hub's rule, which bars "--" because the cache separates the two with it.
bool is_repo_word(std::string_view word) {
  const auto is_letter = [](unsigned char c) { return std::isalnum(c) != 0 || c == '_'; };
  return !word.empty() && word.size() <= 96 && is_letter(word.front()) && is_letter(word.back()) &&
         std::ranges::all_of(word, [&](char c) { return is_letter(c) || c == '-' || c == '.'; }) &&
         word.find("--") == std::string_view::npos && word.find("..") == std::string_view::npos;
}

// Removes the text before the first of `stops` and returns it.
std::string_view take_until(std::string_view& text, std::string_view stops, size_t from = 0) {
  const std::string_view taken = text.substr(0, text.find_first_of(stops, from));
  text.remove_prefix(taken.size());
  return taken;
}

bool skip(std::string_view& text, std::string_view prefix) {
  if (!text.starts_with(prefix)) return false;
  text.remove_prefix(prefix.size());
  return true;
}

// Where a path may follow, a slash ends the revision, except inside refs/pr/N and refs/convert/NAME. Any other revision
// must write its slashes as %2F.
std::string take_revision(std::string_view& text, bool path_follows) {
  size_t from = 0;
  for (const std::string_view reference : {"refs/pr/", "refs/convert/"}) {
    if (text.starts_with(reference)) from = reference.size();
  }
  std::string_view written = take_until(text, path_follows ? "/" : "", from);
  std::string revision;
  while (!written.empty()) {
    revision += skip(written, "%2F") || skip(written, "%2f") ? "/" : take_until(written, "%", 1);
  }
  return revision;
}

}  // namespace

std::string Address::uri() const {
  return fmt::format("{}{}{}", scheme, name, revision == "main" ? "" : "@" + revision);
}

std::optional<Address> parse_address(std::string_view text, RepoKind kind) {
  Address address{.kind = kind};
  const bool takes_path = kind == RepoKind::kDataset || text.ends_with(".gguf");
  if (kind == RepoKind::kDataset) skip(text, "datasets/");  // pandas, DuckDB and huggingface_hub write this prefix.

  const std::string_view owner = take_until(text, "/");
  skip(text, "/");
  const std::string_view name = take_until(text, "@/");
  if (!is_repo_word(owner) || !is_repo_word(name)) return std::nullopt;
  address.name = fmt::format("{}/{}", owner, name);

  if (skip(text, "@")) address.revision = take_revision(text, takes_path);
  if (!is_contained_path(address.revision)) return std::nullopt;

  if (text.empty()) return address;
  if (!takes_path) return std::nullopt;
  skip(text, "/");
  if (text.ends_with('/')) text.remove_suffix(1);
  if (!text.empty() && !is_contained_path(text)) return std::nullopt;
  address.path = text;
  return address;
}

std::vector<std::string_view> components(std::string_view path) {
  std::vector<std::string_view> parts;
  do {
    parts.push_back(take_until(path, "/"));
  } while (skip(path, "/"));
  return parts;
}

bool is_contained_path(std::string_view path) {
  return path.find('\0') == std::string_view::npos && std::ranges::none_of(components(path), [](std::string_view part) {
           return part.empty() || part == "." || part == "..";
         });
}

bool is_sha1(std::string_view text) { return text.size() == 40 && is_hex(text); }
bool is_sha256(std::string_view text) { return text.size() == 64 && is_hex(text); }

}  // namespace graft::hub
