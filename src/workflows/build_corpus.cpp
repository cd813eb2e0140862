#include "workflows/build_corpus.h"

#include "base/log.h"
#include "base/progress.h"
#include "base/spelling.h"
#include "base/system.h"
#include "data/corpus/encoding.h"
#include "data/sources/sources.h"
#include "hub/hub.h"
#include "workflows/inputs/model_folder.h"
#include "workflows/inputs/threads_option.h"

namespace graft::workflows {
namespace {

data::CorpusEncoding choose_encoding(const CorpusSpec& spec) {
  const fs::path folder = find_model(spec.tokenizer, hub::ModelFiles::kWithoutWeights).path;
  data::CorpusEncoding encoding{.tokenizer = text::Tokenizer::load(folder),
                                .threads = static_cast<int>(spec.threads.value_or(usable_cores()))};
  if (!spec.append_eod) return encoding;
  encoding.eod = encoding.tokenizer.eos_id();
  if (encoding.eod) return encoding;
  throw InputError("{}: the tokenizer of {} has no end token; set eos_token in its tokenizer_config.json",
                   spell("append-eod"), spec.tokenizer);
}

// Returns false if a signal stopped it.
bool encode_with_progress(data::TextReader& reader, const data::CorpusEncoding& encoding, data::CorpusWriter& writer,
                          const StopSignal& stop_signal) {
  const int64_t total = std::max<int64_t>(reader.bytes(), 1);  // A pipe has no size.
  Progress progress("corpus", total, Progress::Unit::kBytes);
  const auto show = [&](int64_t done) {
    progress.update(done, data::describe_size(writer.documents(), writer.tokens()));
  };
  const bool finished = data::encode_corpus(reader, encoding, writer, [&] {
    if (writer.tokens() > 0) show(std::min(reader.bytes_read(), total - 1));
    return stop_signal() == 0;
  });
  if (finished && writer.tokens() > 0) show(total);
  return finished;
}

}  // namespace

Options CorpusSpec::options() {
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
       .help = "Write PREFIX.bin and PREFIX.idx",
       .placeholder = "PREFIX",
       .required = true},
      {.name = "append-eod", .target = &append_eod, .help = "End each document with the tokenizer's end token"},
      {.name = "json-keys", .target = &column, .help = "The column that holds the text", .placeholder = "KEY"},
      {.name = "encoding",
       .target = &encoding,
       .help = "The encoding of text files that are neither UTF-8 nor marked by a BOM, such as windows-1252",
       .placeholder = "NAME"},
      threads_option(threads)};
}

Outcome build_corpus(const CorpusSpec& spec, const ListenForStop& listen_for_stop) {
  if (const fs::path name = fs::path(spec.output).filename(); name.empty() || name == "." || name == "..") {
    throw InputError("{}: is a folder, not the start of two files' names; try {}", spell("output", spec.output),
                     (fs::path(spec.output) / "corpus").string());
  }
  const data::CorpusEncoding encoding = choose_encoding(spec);
  data::TextReader reader(data::find_files(spec.data, data::Split::kTrain), spec.column, spec.encoding);

  const StopSignal stop_signal = listen_for_stop();
  data::CorpusWriter writer(spec.output, encoding.tokenizer.size());
  if (!encode_with_progress(reader, encoding, writer, stop_signal)) {
    log::info("interrupted; nothing was written");
    return {.stop_signal = stop_signal()};
  }
  if (writer.tokens() == 0) throw InputError("{}: holds no text", spell("data", spec.data.front()));
  writer.commit();

  const data::CorpusPaths paths(spec.output);
  return {.report = {.json = {{"bin", paths.bin},
                              {"idx", paths.idx},
                              {"documents", writer.documents()},
                              {"tokens", writer.tokens()}},
                     .text = fmt::format("{} and {}: {}", paths.bin, paths.idx,
                                         data::describe_size(writer.documents(), writer.tokens()))}};
}

}  // namespace graft::workflows
