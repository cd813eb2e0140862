#include "server/adapter_paths.h"

#include <algorithm>

#include "base/spelling.h"
#include "server/api/api_error.h"

namespace graft::server {
namespace {

bool is_inside(const fs::path& root, const fs::path& path) {
  return std::ranges::mismatch(root, path).in1 == root.end();
}

// The error is the same whether or not the path exists, so that a client learns nothing about the rest of the disk.
[[noreturn]] void refuse_outside(const std::string& path) {
  throw ApiError({403, "lora_path"}, "{:?} leads out of the server's {}; copy the adapter into it", path,
                 spell("adapter-dir"));
}

// Checks the folder's entries to a depth of `levels`. Two is enough: chat templates are one folder down, and nothing
// deeper is read.
void check_contents(const fs::path& root, const fs::path& folder, const fs::path& shown, int levels) {
  std::error_code error;
  for (const auto& entry : fs::directory_iterator(folder, error)) {
    const fs::path name = shown / entry.path().filename();
    const fs::path target = fs::canonical(entry.path(), error);
    if (error ? entry.is_symlink(error) : !is_inside(root, target)) refuse_outside(name.string());
    if (fs::is_other(target, error)) {  // Reading a pipe would wait for ever.
      throw ApiError({400, "lora_path"}, "{:?} is not a regular file; remove it", name.string());
    }
    if (levels > 1 && fs::is_directory(target, error)) check_contents(root, target, name, levels - 1);
  }
}

}  // namespace

fs::path confined_folder(const fs::path& root, const std::string& path) {
  if (path.find('\0') != std::string::npos) throw ApiError({400, "lora_path"}, "lora_path has a NUL character");
  std::error_code missing;
  std::error_code ignored;
  fs::path folder = fs::canonical(root / path, missing);
  if (!is_inside(root, missing ? fs::weakly_canonical(root / path, ignored) : folder)) refuse_outside(path);
  if (missing || !fs::is_directory(folder, ignored)) {
    throw ApiError({404, "lora_path"}, "the server's {} has no folder {:?}", spell("adapter-dir"), path);
  }
  check_contents(root, folder, path, 2);
  return folder;
}

}  // namespace graft::server
