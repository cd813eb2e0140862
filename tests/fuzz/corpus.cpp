// An input is an indexed corpus: its two files, and perhaps the shares of its splits.
#include <algorithm>

#include "data/corpus/files.h"
#include "data/corpus/samples.h"
#include "fuzz/target.h"

namespace graft::fuzz {
namespace {

constexpr int64_t kCorpusVocabulary = 70'000;

std::string corpus_seed(const fs::path& scratch, int64_t vocabulary, int documents, std::string_view shares) {
  data::CorpusWriter writer(scratch / "c", vocabulary);
  for (int document = 0; document < documents; ++document) {
    writer.append(std::vector<int32_t>((document + 5) % 7, document));
    writer.end_document();
  }
  writer.commit();
  return with_files(
      {{"c.idx", read_file(scratch / "c.idx")}, {"c.bin", read_file(scratch / "c.bin")}, {"split", shares}});
}

void read_every_document(const std::string& prefix) {
  const data::CorpusFiles files(prefix);
  files.fingerprint();
  std::vector<int32_t> ids;
  for (int64_t document = 0; document < files.documents(); ++document) {
    require(files.tokens_before(document) == std::ssize(ids), "documents lie back to back");
    files.read(document, 0, files.length(document), kCorpusVocabulary, ids);
  }
  require(files.tokens_before(files.documents()) == std::ssize(ids), "the documents hold every token");
}

void read_every_sample(const fs::path& scratch) {
  constexpr int64_t kLength = 3;
  const std::string prefix = scratch / "c";
  const data::Corpus corpus = data::open_corpus(
      {.data_path = fs::file_size(prefix + ".bin") % 3 == 0 ? std::vector<std::string>{"1", prefix, "2", prefix}
                                                            : std::vector{prefix},
       .split = fs::exists(scratch / "split") ? read_file(scratch / "split") : "1",
       .sequence_length = kLength,
       .vocabulary = kCorpusVocabulary,
       .samples = {9, 2, 1}});
  for (const data::CorpusSamples& samples : {corpus.training, corpus.validation, corpus.test}) {
    for (int64_t index = 0; index < samples.size(); ++index)
      require(std::ssize(samples[index]) == kLength + 1, "a sample is whole");
  }
}

}  // namespace

Target corpus(const fs::path& scratch) {
  const auto run = [scratch](std::string_view bytes) {
    put_files(scratch, bytes, {"c.idx", "c.bin", "split"});
    read_every_document(scratch / "c");
    read_every_sample(scratch);
  };
  return {run,
          {corpus_seed(scratch, 100, 1, "1"), corpus_seed(scratch, kCorpusVocabulary, 4, "100,0,0"),
           corpus_seed(scratch, 100, 12, "2,1,1")},
          {"\xFF\xFF\xFF\x7F", "\xFF\xFF\xFF\xFF", std::string(4, '\0'), ",", "/", ".", "e9", "-", "nan", "inf"}};
}

}  // namespace graft::fuzz
