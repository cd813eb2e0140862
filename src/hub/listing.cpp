#include "hub/listing.h"

#include <nlohmann/json.hpp>

#include "hub/address.h"

namespace graft::hub {
namespace {

// graft::Json is not used because its look-up is linear, and a listing may have a hundred thousand keys.
using nlohmann::json;

constexpr int kStoredFormat = 1;

template <class Result, class Read>
std::optional<Result> parse(std::string_view text, Read read) {
  try {
    return read(json::parse(text));
  } catch (const json::exception&) {
    return std::nullopt;
  }
}

std::string optional_text(const json& object, const char* key) {
  const auto found = object.find(key);
  return found == object.end() || found->is_null() ? "" : found->get<std::string>();
}

}  // namespace

std::optional<std::string> parse_commit(std::string_view repo_info) {
  const auto commit = parse<std::string>(repo_info, [](const json& info) { return optional_text(info, "sha"); });
  return commit && is_sha1(*commit) ? commit : std::nullopt;
}

std::optional<Listing> parse_listing_page(std::string_view page) {
  return parse<Listing>(page, [](const json& items) {
    Listing listing;
    for (const json& item : items.get_ref<const json::array_t&>()) {
      if (optional_text(item, "type") != "file") continue;
      listing[item.at("path").get<std::string>()] = {
          .size = item.at("size").get<int64_t>(),
          .git_sha1 = optional_text(item, "oid"),
          .lfs_sha256 = item.contains("lfs") ? optional_text(item.at("lfs"), "oid") : "",
          .xet_hash = optional_text(item, "xetHash"),
      };
    }
    return listing;
  });
}

std::optional<std::set<std::string>> parse_shard_names(std::string_view safetensors_index) {
  return parse<std::set<std::string>>(safetensors_index, [](const json& index) {
    std::set<std::string> names;
    for (const json& name : index.at("weight_map")) names.insert(name.get<std::string>());
    return names;
  });
}

std::optional<Listing> parse_stored_listing(std::string_view text) {
  return parse<Listing>(text, [](const json& stored) -> std::optional<Listing> {
    if (stored.at("format_version").get<int>() != kStoredFormat) return std::nullopt;
    Listing listing;
    for (const auto& [path, file] : stored.at("files").get_ref<const json::object_t&>()) {
      const Entry& entry = listing[path] = {
          .size = file.at("size").get<int64_t>(),
          .git_sha1 = optional_text(file, "blob_id"),
          .lfs_sha256 = optional_text(file, "lfs_sha256"),
          .xet_hash = optional_text(file, "xet_hash"),
      };
      if (!is_sound(path, entry)) return std::nullopt;
    }
    return listing;
  });
}

std::string format_stored_listing(const Listing& listing) {
  json stored;
  stored["format_version"] = kStoredFormat;
  json& files = stored["files"] = json::object();
  for (const auto& [path, entry] : listing) {
    json& file = files[path];
    file["size"] = entry.size;
    file["blob_id"] = entry.git_sha1;
    if (!entry.lfs_sha256.empty()) {
      file["lfs_sha256"] = entry.lfs_sha256;
      file["lfs_size"] = entry.size;
    }
    if (!entry.xet_hash.empty()) file["xet_hash"] = entry.xet_hash;
  }
  return stored.dump(1);
}

bool is_sound(const std::string& path, const Entry& entry) {
  return is_contained_path(path) && entry.size >= 0 &&
         (entry.lfs_sha256.empty() ? is_sha1(entry.git_sha1) : is_sha256(entry.lfs_sha256));
}

}  // namespace graft::hub
