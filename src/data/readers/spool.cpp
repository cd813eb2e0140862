#include "data/readers/spool.h"

#include <fcntl.h>
#include <unistd.h>

#include <cstdlib>
#include <system_error>

#include "base/error.h"

namespace graft::data {

Descriptor Spool::finish() && {
  if (!file_) {
    file_ = Descriptor::in_memory();
    folder_ = "a file in memory";
  }
  flush();
  return std::move(file_);
}

void Spool::flush() {
  if (!file_) {
    variable_ = "TMPDIR";
    folder_ = environment()[variable_];
    if (folder_.empty()) folder_ = "/tmp";
    std::string path = folder_ / TemporaryFolder::kPrefix;
    file_ = create_private_file(path);
    if (!file_) refuse();
    unlink(path.c_str());
  }
  for (std::string_view rest = pending_; !rest.empty();) {
    const ssize_t written = ::write(file_.number(), rest.data(), rest.size());
    if (written < 0 && errno != EINTR) refuse();
    if (written > 0) rest.remove_prefix(written);
  }
  pending_.clear();
}

void Spool::refuse() const {
  const std::string cause = std::generic_category().message(errno);
  throw Error(
      "{}: can't be written: {}{}", folder_.string(), cause,
      variable_.empty() ? "" : fmt::format(". The data needs room there, or set {} to another folder", variable_));
}

Descriptor create_private_file(std::string& path) {
  path += "XXXXXX";
  return Descriptor(mkostemp(path.data(), O_CLOEXEC));
}

}  // namespace graft::data
