#include "hub/cache.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>

#include "base/error.h"
#include "base/log.h"

namespace graft::hub {
namespace {

// flock(2), as Python's filelock takes it. Where the file system has no locks, this goes on without one.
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

bool has_size(const fs::path& path, int64_t size) {
  std::error_code error;
  return fs::file_size(path, error) == static_cast<uintmax_t>(size) && !error;
}

std::string read_if_there(const fs::path& path) {
  std::error_code ignored;
  return fs::is_regular_file(path, ignored) && access(path.c_str(), R_OK) == 0 ? read_file(path) : "";
}

bool try_to_write(const fs::path& path, std::string_view bytes) {
  try {
    fs::create_directories(path.parent_path());
    write_file(path, bytes);
    return true;
  } catch (const std::runtime_error&) {
    return false;
  }
}

void make_folder(const fs::path& path) {
  std::error_code error;
  fs::create_directories(path, error);
  if (!error) return;
  throw Error("{}: can't be created: {}. Set HF_HUB_CACHE to a folder that you can write", path.string(),
              error.message());
}

// The link is relative, so that the cache can be moved or mounted elsewhere.
void link_or_copy(const fs::path& blob, const fs::path& file) {
  make_folder(file.parent_path());
  const fs::path partial = file.parent_path() / fmt::format(".{}.{}.partial", blob.filename().string(), getpid());
  std::error_code error;
  fs::remove(partial, error);
  fs::create_symlink(blob.lexically_relative(file.parent_path()), partial, error);
  if (error) fs::copy_file(blob, partial, error);
  if (error) throw Error("{}: can't be written: {}", file.string(), error.message());
  rename_durably(partial, file);
}

}  // namespace

RepoCache::RepoCache(const fs::path& root, const Address& address) {
  const auto words = components(address.name);
  const std::string name = fmt::format("{}--{}--{}", address.kind_in_urls(), words[0], words[1]);
  folder_ = root / name;
  locks_ = root / ".locks" / name;
}

std::optional<std::string> RepoCache::commit_of(const std::string& revision) const {
  if (is_sha1(revision)) return revision;
  std::string commit = read_if_there(folder_ / "refs" / revision);
  if (commit.ends_with('\n')) commit.pop_back();
  return is_sha1(commit) ? std::optional(commit) : std::nullopt;
}

std::optional<Listing> RepoCache::listing(const std::string& commit) const {
  return parse_stored_listing(read_if_there(folder_ / "trees" / (commit + ".json")));
}

void RepoCache::remember_commit(const std::string& revision, const std::string& commit) const {
  if (commit_of(revision) != commit) try_to_write(folder_ / "refs" / revision, commit);
}

void RepoCache::remember_listing(const std::string& commit, const Listing& listing) const {
  try_to_write(folder_ / "trees" / (commit + ".json"), format_stored_listing(listing));
}

std::vector<std::string> RepoCache::paths_in_snapshot(const std::string& commit) const {
  const fs::path folder = snapshot(commit);
  std::vector<std::string> paths;
  std::error_code ignored;
  for (const auto& file : fs::recursive_directory_iterator(folder, ignored)) {
    if (file.is_regular_file(ignored)) paths.push_back(file.path().lexically_relative(folder));
  }
  std::ranges::sort(paths);
  return paths;
}

bool RepoCache::has_file(const std::string& commit, const std::string& path, const Entry& entry) const {
  return has_size(snapshot(commit) / path, entry.size);
}

bool RepoCache::has_blob(const Entry& entry) const { return has_size(blob(entry), entry.size); }

void RepoCache::add(const std::string& commit, const std::string& path, const Entry& entry,
                    const std::function<void(const fs::path&)>& write_blob) const {
  make_folder(locks_);
  make_folder(blob(entry).parent_path());
  const BlobLock lock(locks_ / (entry.blob() + ".lock"), path);
  if (has_file(commit, path, entry)) return;
  const fs::path file = snapshot(commit) / path;
  if (fs::exists(file)) log::warn("{}: has the wrong size, so it is being replaced", file.string());
  if (!has_blob(entry)) write_blob(blob(entry));
  link_or_copy(blob(entry), file);
}

}  // namespace graft::hub
