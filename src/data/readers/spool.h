// Bytes that needn't fit in memory, written once and then read as a file.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "base/files.h"
#include "base/process.h"

namespace graft::data {

class Spool {
 public:
  // In memory while it is small, then in $TMPDIR. It has no name there, so a kill leaves nothing behind.
  Spool() = default;
  // Into an empty file of `folder`, which the environment's `variable` can move.
  Spool(Descriptor file, fs::path folder, std::string variable)
      : file_(std::move(file)), folder_(std::move(folder)), variable_(std::move(variable)) {}

  void write(std::string_view bytes) {
    pending_ += bytes;
    if (pending_.size() >= kMostPending) flush();
  }
  // Either of these ends the writing. The bytes are returned only if they never left memory.
  std::optional<std::string> take_bytes() { return file_ ? std::nullopt : std::optional(std::move(pending_)); }
  Descriptor finish() &&;

 private:
  static constexpr size_t kMostPending = 2 << 20;

  void flush();
  [[noreturn]] void refuse() const;

  Descriptor file_;
  fs::path folder_;
  std::string variable_;
  std::string pending_;
};

// A new file that only its owner can read, named `path` and six more letters, which are added to it. None on failure.
Descriptor create_private_file(std::string& path);

}  // namespace graft::data
