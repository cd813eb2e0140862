#pragma once

#include <filesystem>
#include <string>
#include <string_view>

namespace graft {

namespace fs = std::filesystem;

// An open file descriptor.
class File {
 public:
  // `flags` are open(2)'s. Failing to open for reading is an InputError, for writing an Error.
  File(fs::path path, int flags);
  File(const File&) = delete;
  File& operator=(const File&) = delete;
  ~File();

  void write(std::string_view bytes);
  void sync();
  // An advisory lock until the file closes. False if another holds it; a file system without locks has no holders.
  bool try_lock() const;
  int descriptor() const { return descriptor_; }

 private:
  fs::path path_;
  int descriptor_;
};

// A regular file, mapped read-only.
class MappedFile {
 public:
  explicit MappedFile(const fs::path& path);
  MappedFile(const MappedFile&) = delete;
  MappedFile& operator=(const MappedFile&) = delete;
  ~MappedFile();

  std::string_view bytes() const { return bytes_; }
  // Takes a part of bytes() out of resident memory. It stays readable.
  void release(std::string_view part) const;

 private:
  std::string_view bytes_;
};

// Writes beside `path` and renames on commit(), so readers see the old file or the whole new one.
class AtomicFile {
 public:
  explicit AtomicFile(const fs::path& path);
  ~AtomicFile();

  void write(std::string_view bytes) { file_.write(bytes); }
  void commit();

 private:
  fs::path path_;
  fs::path partial_;
  File file_;
};

// A new, hidden folder inside `parent`. It is removed with its contents.
class TemporaryFolder {
 public:
  static constexpr std::string_view kPrefix = ".graft-";

  explicit TemporaryFolder(const fs::path& parent = fs::temp_directory_path());
  TemporaryFolder(const TemporaryFolder&) = delete;
  TemporaryFolder& operator=(const TemporaryFolder&) = delete;
  ~TemporaryFolder();

  const fs::path& path() const { return path_; }

 private:
  fs::path path_;
};

// Also reads pipes.
std::string read_file(const fs::path& path);
void write_file(const fs::path& path, std::string_view bytes);
// A rename that survives a power cut.
void rename_durably(const fs::path& from, const fs::path& to);

std::string_view without_bom(std::string_view text);

}  // namespace graft
