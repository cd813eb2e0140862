#include "hub/cache_files.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <optional>

#include "base/error.h"
#include "base/log.h"

namespace graft::hub {
namespace {

// An flock(2) lock, compatible with Python's filelock. On a file system without locks, the download runs unlocked.
class BlobLock {
 public:
  BlobLock(const fs::path& path, const std::string& label) {
    struct stat status{};
    do {
      const int descriptor = file_.emplace(path, O_RDWR | O_CREAT).descriptor();
      fchmod(descriptor, 0664);  // Other users of a shared cache must be able to wait on it.
      if (flock(descriptor, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
        log::info("{}: waiting for another process that is downloading it", label);
        while (flock(descriptor, LOCK_EX) != 0 && errno == EINTR) continue;
      }
      // A lock on a file that its last holder deleted excludes nobody.
    } while (fstat(file_->descriptor(), &status) == 0 && status.st_nlink == 0);
  }

 private:
  std::optional<File> file_;
};

void make_folder(const fs::path& path, std::string_view variable) {
  std::error_code error;
  fs::create_directories(path, error);
  if (!error) return;
  throw Error("{}: can't be created: {}. Set {} to a folder that you can write", path.string(), error.message(),
              variable);
}

// The link is relative, so that the cache can be moved or mounted elsewhere.
void link_or_copy(const fs::path& blob, const fs::path& file) {
  const fs::path partial = file.parent_path() / fmt::format(".{}.{}.partial", blob.filename().string(), getpid());
  std::error_code error;
  fs::remove(partial, error);
  fs::create_symlink(blob.lexically_relative(file.parent_path()), partial, error);
  if (error) fs::copy_file(blob, partial, error);
  if (error) throw Error("{}: can't be written: {}", file.string(), error.message());
  rename_durably(partial, file);
}

}  // namespace

bool has_size(const fs::path& path, int64_t size) {
  std::error_code error;
  return fs::file_size(path, error) == static_cast<uintmax_t>(size) && !error;
}

void add_to_cache(const CacheFile& wanted, const std::function<void(const fs::path&)>& write_blob) {
  make_folder(wanted.lock.parent_path(), wanted.variable);
  make_folder(wanted.blob.parent_path(), wanted.variable);
  const BlobLock lock(wanted.lock, wanted.label);
  if (has_size(wanted.file, wanted.size)) return;
  if (fs::exists(wanted.file)) log::warn("{}: has the wrong size, so it is being replaced", wanted.file.string());
  if (!has_size(wanted.blob, wanted.size)) write_blob(wanted.blob);
  make_folder(wanted.file.parent_path(), wanted.variable);
  link_or_copy(wanted.blob, wanted.file);
}

}  // namespace graft::hub
