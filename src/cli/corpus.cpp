#include "base/log.h"
#include "base/progress.h"
#include "base/system.h"
#include "cli/commands.h"
#include "cli/interrupt.h"
#include "cli/threads_option.h"
#include "data/corpus_encoding.h"
#include "data/sources.h"
#include "hub/hub.h"

namespace graft::cli {
namespace {

struct CorpusOptions {
  std::string tokenizer;
  std::vector<std::string> data;
  std::string output;
  std::string column = "text";
  std::string encoding;
  bool append_eod = false;
  std::optional<int64_t> threads;
  bool json = false;

  Options declare() {
    return {
        {.name = "tokenizer",
         .target = &tokenizer,
         .help = "A model's folder, [hf://]owner/name[@revision] or s3://bucket/folder",
         .placeholder = "MODEL",
         .required = true},
        {.name = "data",
         .target = &data,
         .help = "JSON, JSON Lines, Parquet or .txt: files, folders, globs, hf://owner/name[/path] or s3://bucket/key",
         .placeholder = "PATH",
         .required = true},
        {.name = "output",
         .target = &output,
         .help = "Writes PREFIX.bin and PREFIX.idx",
         .placeholder = "PREFIX",
         .required = true},
        {.name = "append-eod", .target = &append_eod, .help = "End each document with the tokenizer's end token"},
        {.name = "json-keys", .target = &column, .help = "The column that holds the text", .placeholder = "KEY"},
        {.name = "encoding",
         .target = &encoding,
         .help = "The encoding of text files that are neither UTF-8 nor marked by a BOM, such as windows-1252",
         .placeholder = "NAME"},
        threads_option(threads),
        {.name = "json", .target = &json, .help = "Print the files' names and counts as JSON"}};
  }
};

data::CorpusEncoding choose_encoding(const CorpusOptions& options) {
  const fs::path folder = hub::resolve_model(options.tokenizer, hub::ModelFiles::kWithoutWeights).path;
  data::CorpusEncoding encoding{.tokenizer = text::Tokenizer::load(folder),
                                .threads = static_cast<int>(options.threads.value_or(usable_cores()))};
  if (!options.append_eod) return encoding;
  encoding.eod = encoding.tokenizer.eos_id();
  if (encoding.eod) return encoding;
  throw InputError("--append-eod: the tokenizer of {} has no end token; set eos_token in its tokenizer_config.json",
                   options.tokenizer);
}

// False if a signal stopped it.
bool encode_with_progress(data::TextReader& reader, const data::CorpusEncoding& encoding, data::CorpusWriter& writer,
                          const InterruptGuard& interrupt) {
  const int64_t total = std::max<int64_t>(reader.bytes(), 1);  // A pipe has no size.
  Progress progress("corpus", total, Progress::Unit::kBytes);
  const auto show = [&](int64_t done) {
    progress.update(done, data::describe_size(writer.documents(), writer.tokens()));
  };
  const bool finished = data::encode_corpus(reader, encoding, writer, [&] {
    if (writer.tokens() > 0) show(std::min(reader.bytes_read(), total - 1));
    return interrupt.signal() == 0;
  });
  if (finished && writer.tokens() > 0) show(total);
  return finished;
}

}  // namespace

int corpus_command(Arguments arguments) {
  CorpusOptions options;
  const Usage usage{"corpus", "Tokenizes text into Megatron's indexed format, for `graft pretrain`.",
                    "graft corpus --tokenizer openai-community/gpt2 --data texts.jsonl --output texts --append-eod"};
  if (!parse_options(usage, options.declare(), arguments)) return 0;
  if (const fs::path name = fs::path(options.output).filename(); name.empty() || name == "." || name == "..") {
    throw InputError("--output {}: is a folder, not the start of two files' names; try {}", options.output,
                     (fs::path(options.output) / "corpus").string());
  }
  const data::CorpusEncoding encoding = choose_encoding(options);
  data::TextReader reader(data::find_files(options.data, data::Split::kTrain), options.column, options.encoding);

  const InterruptGuard interrupt;
  data::CorpusWriter writer(options.output, encoding.tokenizer.size());
  if (!encode_with_progress(reader, encoding, writer, interrupt)) {
    log::info("interrupted; nothing was written");
    return 128 + interrupt.signal();
  }
  if (writer.tokens() == 0) throw InputError("--data {}: holds no text", options.data.front());
  writer.commit();

  const data::CorpusPaths paths(options.output);
  if (options.json) {
    const Json report = {
        {"bin", paths.bin}, {"idx", paths.idx}, {"documents", writer.documents()}, {"tokens", writer.tokens()}};
    fmt::print("{}\n", report.dump());
  } else {
    fmt::print("{} and {}: {}\n", paths.bin, paths.idx, data::describe_size(writer.documents(), writer.tokens()));
  }
  return 0;
}

}  // namespace graft::cli
