#include "data/cache/token_cache.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <system_error>
#include <vector>

#include "base/log.h"
#include "hub/settings.h"

namespace graft::data {
namespace {

constexpr const char* kCacheVariable = "GRAFT_TOKEN_CACHE";
constexpr uintmax_t kMostCachedBytes = uintmax_t{10} << 30;
constexpr auto kLongestUnused = std::chrono::days(30);

// Matches KEY.tokens, KEY.lock and KEY.partialXXXXXX. The user may keep other files in the same folder.
bool is_cache_file(const fs::path& path) {
  constexpr size_t kKeyDigits = 32;
  const std::string key = path.stem();
  const std::string kind = path.extension();
  return key.size() == kKeyDigits && key.find_first_not_of("0123456789abcdef") == std::string::npos &&
         (kind == ".tokens" || kind == ".lock" || kind.starts_with(".partial"));
}

// NFS gives an exclusive lock only on a file that is open for writing.
Descriptor open_to_lock(const fs::path& path, int flags = 0) {
  return Descriptor(open(path.c_str(), flags | O_RDWR | O_NOFOLLOW | O_CLOEXEC, S_IRUSR | S_IWUSR));
}

// Whether another process has locked the file. If not, this one now has. It is false on a file system without locks.
bool is_held(const Descriptor& file) { return flock(file.number(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK; }

void remove_unless_held(const fs::path& path) {
  if (const Descriptor file = open_to_lock(path); file && !is_held(file)) unlink(path.c_str());
}

// Removes what killed runs left, files long unused, and the least recently used of those beyond the limit.
void evict(const fs::path& folder) {
  struct Kept {
    fs::file_time_type used;
    uintmax_t bytes;
    fs::path path;
  };
  std::vector<Kept> files;
  std::error_code gone;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder, gone)) {
    if (!is_cache_file(entry.path())) continue;
    if (entry.path().extension() != ".tokens") {
      remove_unless_held(entry.path());
    } else if (Kept file{entry.last_write_time(gone), entry.file_size(gone), entry.path()}; !gone) {
      files.push_back(std::move(file));
    }
  }
  std::ranges::sort(files, std::greater(), &Kept::used);
  uintmax_t bytes = 0;
  for (const Kept& file : files) {
    if (bytes + file.bytes > kMostCachedBytes || file.used < fs::file_time_type::clock::now() - kLongestUnused) {
      remove_unless_held(file.path);
    } else {
      bytes += file.bytes;
    }
  }
}

}  // namespace

fs::path token_cache_folder() {
  const std::string named = environment()[kCacheVariable];
  if (named == "off") return {};
  return named.empty() ? hub::graft_cache() / "tokens" : fs::absolute(hub::expand_home(named));
}

CachedTokens::~CachedTokens() {
  if (!partial_.empty()) unlink(partial_.c_str());
  if (write_lock_) unlink((stem_ + ".lock").c_str());
}

Descriptor CachedTokens::open() const {
  Descriptor file(::open((stem_ + ".tokens").c_str(), O_RDONLY | O_CLOEXEC));
  if (file) {
    flock(file.number(), LOCK_SH | LOCK_NB);
    futimens(file.number(), nullptr);  // The file's time records its last use.
  }
  return file;
}

void CachedTokens::lock_for_writing() {
  std::error_code reported_by_start;
  if (fs::create_directories(folder_, reported_by_start))
    fs::permissions(folder_, fs::perms::owner_all, reported_by_start);
  write_lock_ = open_to_lock(stem_ + ".lock", O_CREAT);
  if (!write_lock_ || !is_held(write_lock_)) return;
  log::info("waiting for another process, which is tokenising the same data");
  while (flock(write_lock_.number(), LOCK_EX) != 0 && errno == EINTR) continue;
}

Spool CachedTokens::start() {
  evict(folder_);
  std::string path = stem_ + ".partial";
  Descriptor file = create_private_file(path);
  if (!file) {
    const std::string cause = std::generic_category().message(errno);
    log::warn(
        "{}: can't be written ({}), so the tokens aren't kept for the next run; set {} to another folder, or to off",
        folder_.string(), cause, kCacheVariable);
    return {};
  }
  partial_ = path;
  flock(file.number(), LOCK_SH | LOCK_NB);
  return {std::move(file), folder_, kCacheVariable};
}

// There is no fsync: after a power cut, the checksum shows whether the file is whole.
void CachedTokens::keep() {
  if (!partial_.empty() && rename(partial_.c_str(), (stem_ + ".tokens").c_str()) == 0) partial_.clear();
}

}  // namespace graft::data
