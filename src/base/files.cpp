#include "base/files.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstdlib>
#include <system_error>

#include "base/error.h"

namespace graft {
namespace {

std::string last_error() { return std::generic_category().message(errno); }

}  // namespace

File::File(fs::path path, int flags)
    : path_(std::move(path)), descriptor_(open(path_.c_str(), flags | O_CLOEXEC, 0666)) {
  if (descriptor_ >= 0) return;
  const std::string cause = last_error();
  if ((flags & O_ACCMODE) == O_RDONLY) throw InputError("{}: can't be read: {}", path_.string(), cause);
  throw Error("{}: can't be written: {}", path_.string(), cause);
}

File::~File() { close(descriptor_); }

void File::write(std::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t written = ::write(descriptor_, bytes.data(), bytes.size());
    if (written < 0 && errno == EINTR) continue;
    if (written < 0) throw Error("{}: can't be written: {}", path_.string(), last_error());
    bytes.remove_prefix(written);
  }
}

void File::sync() {
  // EINVAL: this file system can't sync this kind of file.
  if (fsync(descriptor_) != 0 && errno != EINVAL) throw Error("{}: can't be written: {}", path_.string(), last_error());
}

bool File::try_lock() const { return flock(descriptor_, LOCK_EX | LOCK_NB) == 0 || errno != EWOULDBLOCK; }

MappedFile::MappedFile(const fs::path& path) {
  const File file(path, O_RDONLY);
  struct stat status{};
  if (fstat(file.descriptor(), &status) != 0 || !S_ISREG(status.st_mode)) {
    throw InputError("{}: is not a regular file", path.string());
  }
  if (status.st_size == 0) return;
  void* address = mmap(nullptr, status.st_size, PROT_READ, MAP_PRIVATE, file.descriptor(), 0);
  if (address == MAP_FAILED) throw Error("{}: can't be mapped: {}", path.string(), last_error());
  bytes_ = {static_cast<const char*>(address), static_cast<size_t>(status.st_size)};
}

MappedFile::~MappedFile() {
  if (!bytes_.empty()) munmap(const_cast<char*>(bytes_.data()), bytes_.size());
}

void MappedFile::release(std::string_view part) const {
  const size_t into_page = (part.data() - bytes_.data()) % sysconf(_SC_PAGESIZE);
  madvise(const_cast<char*>(part.data() - into_page), part.size() + into_page, MADV_DONTNEED);
}

AtomicFile::AtomicFile(const fs::path& path)
    : path_(path),
      partial_(path.parent_path() / fmt::format(".{}.{}.partial", path.filename().string(), getpid())),
      file_(partial_, O_WRONLY | O_CREAT | O_TRUNC) {}

AtomicFile::~AtomicFile() { unlink(partial_.c_str()); }

void AtomicFile::commit() {
  file_.sync();
  rename_durably(partial_, path_);
}

TemporaryFolder::TemporaryFolder(const fs::path& parent) {
  std::string name = (parent / kPrefix).string() + "XXXXXX";
  if (mkdtemp(name.data()) == nullptr) throw Error("{}: can't be written: {}", parent.string(), last_error());
  path_ = name;
}

TemporaryFolder::~TemporaryFolder() {
  std::error_code ignored;
  fs::remove_all(path_, ignored);
}

std::string read_file(const fs::path& path) {
  const File file(path, O_RDONLY);
  std::string bytes;
  std::array<char, 1 << 16> buffer;
  while (const ssize_t count = read(file.descriptor(), buffer.data(), buffer.size())) {
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) throw InputError("{}: can't be read: {}", path.string(), last_error());
    bytes.append(buffer.data(), count);
  }
  return bytes;
}

void write_file(const fs::path& path, std::string_view bytes) {
  AtomicFile file(path);
  file.write(bytes);
  file.commit();
}

void rename_durably(const fs::path& from, const fs::path& to) {
  if (rename(from.c_str(), to.c_str()) != 0) throw Error("{}: can't be written: {}", to.string(), last_error());
  File(fs::absolute(to).parent_path(), O_RDONLY | O_DIRECTORY).sync();
}

std::string_view without_bom(std::string_view text) { return text.starts_with("\xEF\xBB\xBF") ? text.substr(3) : text; }

}  // namespace graft
