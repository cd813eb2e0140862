// A buffer that spills to disk. It is written once, and then read as a file.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "base/files.h"
#include "base/process.h"

namespace graft::data {

class Spool {
 public:
  // Keeps the bytes in memory while they are few, and then in $TMPDIR. The file there is unlinked at once, so a killed
  // process leaves nothing behind.
  Spool() = default;
  // Writes to `file`, an empty file in `folder`. Errors name `variable` as the way to choose another folder.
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

// Creates a file that only its owner can read. Its name is `path` plus six random letters, which are appended to
// `path`. Returns an empty descriptor on failure.
Descriptor create_private_file(std::string& path);

}  // namespace graft::data
