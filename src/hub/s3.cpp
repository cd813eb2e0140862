#include "hub/s3.h"

#include <algorithm>
#include <atomic>
#include <cctype>
#include <future>

#include "base/checksum.h"
#include "base/log.h"
#include "base/progress.h"
#include "hub/bucket.h"
#include "hub/cache_files.h"

namespace graft::hub {
namespace {

struct Location {
  std::string bucket;
  std::string key;  // It has no final slash.
  bool is_folder = false;
};

Location parse_location(const std::string& uri) {
  const std::string text = uri.substr(kS3Scheme.size());
  const size_t slash = std::min(text.find('/'), text.size());
  Location location{text.substr(0, slash), text.substr(std::min(slash + 1, text.size())), text.ends_with('/')};
  if (location.key.ends_with('/')) location.key.pop_back();
  const auto is_plain = [](unsigned char c) { return std::isalnum(c) != 0 || c == '-' || c == '.' || c == '_'; };
  // The message doesn't quote the address, because some tools accept secret keys in one.
  if (!is_contained_path(location.bucket) || !std::ranges::all_of(location.bucket, is_plain)) {
    throw InputError("an s3:// address is written s3://bucket/key. Keys and the endpoint come from AWS_* variables");
  }
  if (!location.key.empty() && !is_contained_path(location.key)) {
    throw InputError("{}: has an empty, . or .. part, which Graft can't name a file by", uri);
  }
  return location;
}

struct Folder {
  std::string key;
  std::string wanted;  // An object's name or a glob, or empty for the whole folder.
  std::vector<std::string> paths;

  std::string key_of(const std::string& path) const { return key.empty() ? path : key + "/" + path; }
};

// Splits `key` at the last slash up to the index `place`, into a folder and what is wanted in it.
Folder folder_above(const std::string& key, size_t place) {
  const size_t slash = key.rfind('/', place);
  return slash == std::string::npos ? Folder{"", key} : Folder{key.substr(0, slash), key.substr(slash + 1)};
}

// A key is taken literally before it is taken as a glob, and never as the start of a longer name.
Folder find_folder(const Bucket& bucket, const Location& location) {
  const std::string& key = location.key;
  if (!key.empty() && !location.is_folder && bucket.has_object(key)) {
    Folder folder = folder_above(key, key.size());
    folder.paths = {folder.wanted};
    return folder;
  }
  Folder folder{key, "", bucket.paths_under(key)};
  if (const size_t wildcard = key.find_first_of("*?["); folder.paths.empty() && wildcard != std::string::npos) {
    folder = folder_above(key, wildcard);
    folder.paths = bucket.paths_under(folder.key);
  }
  return folder;
}

// Requests spend most of their time waiting, so several run concurrently. The first failure ends the work.
void for_each_concurrently(size_t count, const std::function<void(size_t)>& work) {
  std::atomic<size_t> next = 0;
  std::vector<std::future<void>> workers(std::min(count, Bucket::kConcurrentRequests));
  for (auto& worker : workers) {
    worker = std::async(std::launch::async, [&] {
      try {
        for (size_t i = next++; i < count; i = next++) work(i);
      } catch (...) {
        next = count;
        throw;
      }
    });
  }
  for (auto& worker : workers) worker.get();
}

std::string hash_of(std::string_view text) { return fmt::format("{:016x}{:016x}", checksum(text), checksum(text, 1)); }

class Mirror {
 public:
  Mirror(const S3Settings& settings, const Bucket& bucket, const Location& location, const Folder& folder)
      : bucket_(bucket),
        folder_(folder),
        endpoint_(settings.endpoint),
        root_(settings.cache / "v1" / location.bucket) {}

  // Returns the snapshot that holds exactly these paths, as they are now.
  fs::path snapshot_of(const std::string& uri, const std::vector<std::string>& paths) const {
    if (const auto odd = std::ranges::find_if_not(paths, is_contained_path); odd != paths.end()) {
      throw InputError("{}: {:?} has an empty, . or .. part, which Graft can't name a file by", uri, *odd);
    }
    std::vector<Bucket::Object> objects(paths.size());
    for_each_concurrently(paths.size(), [&](size_t i) { objects[i] = bucket_.describe(folder_.key_of(paths[i])); });

    std::string names;
    for (size_t i = 0; i < paths.size(); ++i) names += fmt::format("{:?}{}", paths[i], blob_name(objects[i]));
    fs::path snapshot = root_ / "snapshots" / hash_of(names);

    std::vector<CacheFile> files;
    int64_t bytes = 0;
    for (size_t i = 0; i < paths.size(); ++i) {
      const std::string name = blob_name(objects[i]);
      const CacheFile& file = files.emplace_back(snapshot / paths[i], root_ / "blobs" / name, root_ / "locks" / name,
                                                 objects[i].size, paths[i], "GRAFT_CACHE");
      if (!has_size(file.blob, file.size)) bytes += file.size;
    }
    if (bytes > 0) log::info("{}: downloading {}", uri, format_bytes(bytes));

    // Small objects are downloaded concurrently. Large ones are downloaded one at a time, each in concurrent parts.
    const auto add = [&](size_t i, bool large) {
      if ((files[i].size > Bucket::kPartBytes) != large || has_size(files[i].file, files[i].size)) return;
      add_to_cache(files[i], [&](const fs::path& blob) { bucket_.download(objects[i], blob); });
    };
    for_each_concurrently(files.size(), [&](size_t i) { add(i, false); });
    for (size_t i = 0; i < files.size(); ++i) add(i, true);
    return snapshot;
  }

 private:
  std::string blob_name(const Bucket::Object& object) const {
    return hash_of(fmt::format("{:?}{:?}{}{:?}", endpoint_, object.key, object.size, object.version));
  }

  const Bucket& bucket_;
  const Folder& folder_;
  std::string endpoint_;
  fs::path root_;
};

}  // namespace

Snapshot fetch_s3_snapshot(const std::string& uri, const SelectInFolder& select, const std::string& role) {
  const Location location = parse_location(uri);
  const S3Settings settings = S3Settings::from_environment();
  const Bucket bucket(settings, location.bucket, role);
  const Folder folder = find_folder(bucket, location);
  if (folder.paths.empty()) throw InputError("{}: no such bucket, object or folder. Check the name", uri);

  const Mirror mirror(settings, bucket, location, folder);
  const Address address{.name = folder.key.empty() ? location.bucket : location.bucket + "/" + folder.key,
                        .path = folder.wanted,
                        .scheme = kS3Scheme};
  const auto read = [&](const std::string& path) { return read_file(mirror.snapshot_of(uri, {path}) / path); };
  Selection selection = select(address, {.paths = folder.paths, .read = read});
  return {.folder = mirror.snapshot_of(uri, selection.paths), .selection = std::move(selection)};
}

}  // namespace graft::hub
