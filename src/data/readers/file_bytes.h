// The bytes of a data file or a pipe, decompressed if they are gzip or zstd. They are memory-mapped, so they needn't
// fit in memory.
#pragma once

#include <memory>
#include <string>
#include <string_view>

#include "data/notice.h"
#include "data/readers/spool.h"

namespace graft::data {

class FileBytes {
 public:
  explicit FileBytes(const fs::path& path, Notify notify = log_notice);

  std::string_view bytes() const { return mapped_->bytes(); }
  const std::string& name() const { return name_; }
  // Replaces the bytes with a converted copy.
  void replace(Spool bytes);

  // Pages that have been read count as the process's memory until they are released. They stay readable.
  void release() const { mapped_->release(bytes()); }
  // Tells how far a sequential reader has come, so that the pages before `rest` can be released. The reader may rewind.
  void reached(std::string_view rest) {
    const size_t offset = rest.data() - bytes().data();
    // After a rewind, the unsigned difference wraps to a large number, which also triggers a release.
    if (offset - released_ >= kReleasedAtOnce) release_before(offset);
  }

  template <class... Args>
  void inform(fmt::format_string<Args...> format, Args&&... args) const {
    notify_({false, fmt::format(format, std::forward<Args>(args)...)});
  }

 private:
  static constexpr size_t kReleasedAtOnce = 2 << 20;  // One page fault maps at most a huge page.

  void release_before(size_t offset);
  void unpack();

  std::string name_;
  Notify notify_;
  std::unique_ptr<MappedFile> mapped_;
  size_t released_ = 0;
};

// Refuses a decompression bomb: a small file that would fill the disk or the memory.
void check_unpacked_size(uint64_t unpacked, uint64_t packed, std::string_view file);

}  // namespace graft::data
