#include "data/load.h"

#include <unistd.h>

#include "base/checksum.h"
#include "base/spelling.h"
#include "data/cache/token_cache.h"
#include "data/row_encoder.h"
#include "data/sources/data_files.h"

namespace graft::data {
namespace {

constexpr uintmax_t kLeastCachedBytes = 1 << 20;  // Smaller data is tokenised in a fraction of a second.

bool is_worth_caching(const std::vector<fs::path>& files, const TextFormat* format) {
  if (format != nullptr && (!format->files_checksum || format->clock == TextFormat::Clock::kTime)) return false;
  uintmax_t bytes = 0;
  for (const fs::path& file : files) {
    if (!fs::is_regular_file(file)) return false;  // A pipe can be read only once.
    bytes += fs::file_size(file);
  }
  return bytes >= kLeastCachedBytes;
}

// Hashes everything that decides the tokens, the counts and the messages. That includes the program, which spells the
// options in the stored messages. It also hashes the user's id, since only the file's owner can read it.
std::string cache_key(const std::vector<fs::path>& files, const TextFormat* format, const DatasetOptions& options) {
  // A new member of the options breaks this line, so that it isn't forgotten.
  const auto& [columns, prompt, completion, optional, ignored, encoding, train_on, max_length, model_length, vocabulary,
               skips, threads, split, cache, kind] = options;
  std::string all = fmt::format("{} {} {} {:?} {:?} {:?} {} {:?} {:?} {} {} {} {} {} {}", kTokenFileVersion,
                                file_checksum("/proc/self/exe"), geteuid(), columns, prompt, completion, optional,
                                ignored, encoding, static_cast<int>(train_on), max_length.value_or(0), model_length,
                                vocabulary, skips, static_cast<int>(kind));
  if (format != nullptr) {
    const std::string date = format->date.empty() ? local_date() : format->date;
    all += fmt::format(" {} {}", *format->files_checksum, format->clock == TextFormat::Clock::kDate ? date : "");
  }
  for (const fs::path& file : files) {
    all += fmt::format("\n{:?} {} {}", format_extension(file.string()), fs::file_size(file), file_checksum(file));
  }
  return fmt::format("{:016x}{:016x}", checksum(all, 0), checksum(all, 1));
}

Dataset load_files(const std::vector<fs::path>& files, const Columns& columns, const TextFormat* format,
                   const DatasetOptions& options) {
  TokenFileLabel label{.files = {files.begin(), files.end()}};
  const auto encode_into = [&](Spool output) {
    TokenWriter writer(std::move(output), label);
    encode_rows(files, columns, format, options, writer);
    return Dataset::written_by(std::move(writer), options.length_limit());
  };
  if (options.cache.empty() || !is_worth_caching(files, format)) return encode_into({});

  label.key = cache_key(files, format, options);
  CachedTokens cached(options.cache, label.key);
  const auto reuse = [&]() -> std::optional<Dataset> {
    Descriptor file = cached.open();
    return file ? Dataset::open(std::make_shared<TokenFile>(std::move(file), label), options.length_limit())
                : std::nullopt;
  };
  std::optional<Dataset> dataset = reuse();
  if (!dataset) {
    cached.lock_for_writing();
    dataset = reuse();
  }
  if (dataset) {
    for (const Notice& notice : dataset->notices) log_notice(notice);
    return *std::move(dataset);
  }
  dataset = encode_into(cached.start());
  // The key has changed if a file or the date did while the rows were being encoded.
  if (cache_key(files, format, options) == label.key) cached.keep();
  return *std::move(dataset);
}

}  // namespace

Dataset load_dataset(const std::vector<std::string>& sources, const TextFormat* format, const DatasetOptions& options) {
  if (options.length_limit() < 2) {
    throw InputError("{} is {}, but must be at least 2: a token and the next", spell("max-length"),
                     options.length_limit());
  }
  const Columns columns({.map = options.columns,
                         .prompt_template = options.prompt_template,
                         .completion_template = options.completion_template,
                         .ignored = options.ignore_columns});
  if (sources.empty())
    throw InputError("no data was given; name a file, a folder or an hf:// or s3:// address with {}", spell("data"));
  std::vector<fs::path> files;
  std::vector<size_t> last_files;  // The index of each source's last file.
  for (const std::string& source : sources) {
    std::ranges::move(find_files({source}, options.split), std::back_inserter(files));
    last_files.push_back(files.size() - 1);
  }
  Dataset dataset = load_files(files, columns, format, options);
  const std::vector<size_t> file_ends = std::exchange(dataset.source_ends, {});
  for (const size_t file : last_files) dataset.source_ends.push_back(file_ends[file]);
  dataset.files = std::move(files);
  return dataset;
}

}  // namespace graft::data
