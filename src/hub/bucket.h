// One S3 bucket, through Arrow's file system. Its methods may be called from several threads.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "hub/settings.h"

namespace arrow::fs {
class FileSystem;
}

namespace graft::hub {

class Bucket {
 public:
  static constexpr int64_t kPartBytes = 8 << 20;
  static constexpr size_t kConcurrentRequests = 8;

  struct Object {
    std::string key;
    int64_t size = 0;
    std::string version;  // The ETag.

    bool operator==(const Object&) const = default;
  };

  // `role` is the ARN of an IAM role to assume, or is empty.
  Bucket(const S3Settings& settings, std::string name, const std::string& role);

  bool has_object(const std::string& key) const;
  // Lists the objects under a folder, at any depth, as sorted relative paths. The folder "" is the whole bucket.
  std::vector<std::string> paths_under(const std::string& folder) const;
  Object describe(const std::string& key) const;
  // Continues FILE.incomplete, if an earlier process left one, so `file` must be named for the object's version.
  void download(const Object& object, const fs::path& file) const;

 private:
  [[noreturn]] void fail(const std::string& key, const std::string& message) const;

  std::string name_;
  std::string server_;  // The server's name in messages.
  bool assumes_role_;
  std::shared_ptr<arrow::fs::FileSystem> files_;
};

}  // namespace graft::hub
