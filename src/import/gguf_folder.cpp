#include "import/gguf_folder.h"

#include "base/checksum.h"
#include "import/gguf_config.h"
#include "import/gguf_tokenizer.h"
#include "import/gguf_weights.h"
#include "model/families/families.h"

namespace graft::importing {
namespace {

constexpr const char* kLink = "graft-weights.gguf";
// This is part of a folder's name. Raise it whenever the same file would give other tokenizer files.
constexpr int kTokenizerRevision = 1;

}  // namespace

fs::path folder_for_gguf(const fs::path& file, const fs::path& cache) {
  const GgufFile gguf = read_gguf(file);
  const Json config = config_of(gguf);
  model::read_config(Settings(config, gguf.name));  // Any refusal then names the file, and not the folder.
  const uint64_t key =
      checksum(fmt::format("{}\n{}\n{}", kTokenizerRevision, gguf.name, config.dump()), gguf.header_checksum);
  fs::path folder = cache / fmt::format("{:016x}", key);
  if (fs::exists(folder)) return folder;

  fs::create_directories(cache);
  const TemporaryFolder staging(cache);
  const fs::path staged = staging.path() / "model";
  fs::create_directory(staged);
  write_json(staged / "config.json", config);
  for (const auto& [name, text] : tokenizer_files_of(gguf)) {
    fs::create_directories((staged / name).parent_path());
    write_file(staged / name, text);
  }
  fs::create_symlink(fs::absolute(file), staged / kLink);
  std::error_code error;
  fs::rename(staged, folder, error);
  // Another rank may have made the same folder meanwhile.
  if (error && !fs::exists(folder)) throw Error("{}: can't be made: {}", folder.string(), error.message());
  return folder;
}

std::optional<fs::path> gguf_file_in(const fs::path& folder) {
  std::error_code absent;
  fs::path file = fs::read_symlink(folder / kLink, absent);
  return absent ? std::nullopt : std::optional(std::move(file));
}

model::ModelSource open_any_model(const fs::path& folder) {
  const std::optional<fs::path> file = gguf_file_in(folder);
  if (!file) return model::open_model(folder);
  return open_gguf_model(read_gguf(*file),
                         model::read_config(Settings(read_json(folder / "config.json"), file->string())));
}

}  // namespace graft::importing
