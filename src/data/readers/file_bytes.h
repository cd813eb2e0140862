// What a data file or a pipe holds, unpacked if it is gzip or zstd. It is mapped, and needn't fit in memory.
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
  // Holds text that had to be converted.
  void replace(Spool bytes);

  // Pages that have been read count as the process's memory until they are released. They stay readable.
  void release() const { mapped_->release(bytes()); }
  // Now and then releases the pages before `rest`. It is for a reader that goes front to back, and may start again.
  void reached(std::string_view rest) {
    const size_t offset = rest.data() - bytes().data();
    if (offset - released_ >= kReleasedAtOnce) release_before(offset);  // After a rewind, this wraps round.
  }

  template <class... Args>
  void inform(fmt::format_string<Args...> format, Args&&... args) const {
    notify_({false, fmt::format(format, std::forward<Args>(args)...)});
  }

 private:
  static constexpr size_t kReleasedAtOnce = 2 << 20;  // A huge page: the most that one fault maps.

  void release_before(size_t offset);
  void unpack();

  std::string name_;
  Notify notify_;
  std::unique_ptr<MappedFile> mapped_;
  size_t released_ = 0;
};

// Refuses a small file that would fill the disk or the memory.
void check_unpacked_size(uint64_t unpacked, uint64_t packed, std::string_view file);

}  // namespace graft::data
