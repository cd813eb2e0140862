// Times the tokenizer, for bench/tokenizing.py.
// Usage: tokenize_bench MODEL TEXTS THREADS [IDS]. TEXTS holds texts that each end in a zero byte. IDS, if given,
// receives each text's ids and then -1, as 32-bit integers.
#include <fmt/format.h>

#include <algorithm>
#include <atomic>
#include <ctime>
#include <future>
#include <string>
#include <vector>

#include "base/error.h"
#include "base/files.h"
#include "base/progress.h"
#include "text/tokenizer/tokenizer.h"

namespace {

using graft::text::Encoding;
using graft::text::Tokenizer;

std::vector<std::string_view> split_texts(std::string_view bytes) {
  std::vector<std::string_view> texts;
  for (size_t end = bytes.find('\0'); end != std::string_view::npos; end = bytes.find('\0')) {
    texts.push_back(bytes.substr(0, end));
    bytes.remove_prefix(end + 1);
  }
  return texts;
}

std::vector<Encoding> encode_all(const Tokenizer& tokenizer, const std::vector<std::string_view>& texts, int threads) {
  std::vector<Encoding> encodings(texts.size());
  std::atomic<size_t> next = 0;
  std::vector<std::future<void>> workers(threads);
  for (auto& worker : workers) {
    worker = std::async(std::launch::async, [&] {
      for (size_t at = next++; at < texts.size(); at = next++) {
        encodings[at] = tokenizer.encode(texts[at], Tokenizer::Specials::kNone);
      }
    });
  }
  for (auto& worker : workers) worker.get();
  return encodings;
}

void write_ids(const graft::fs::path& path, const std::vector<Encoding>& encodings) {
  std::vector<int32_t> ids;
  for (const Encoding& encoding : encodings) {
    ids.insert(ids.end(), encoding.ids.begin(), encoding.ids.end());
    ids.push_back(-1);
  }
  graft::write_file(path, {reinterpret_cast<const char*>(ids.data()), ids.size() * sizeof(int32_t)});
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc != 4 && argc != 5) throw graft::InputError("usage: tokenize_bench MODEL TEXTS THREADS [IDS]");
  const graft::Stopwatch loading;
  const Tokenizer tokenizer = Tokenizer::load(argv[1]);
  const double load_seconds = loading.seconds();

  const std::string bytes = graft::read_file(argv[2]);
  const std::vector<std::string_view> texts = split_texts(bytes);
  const std::clock_t cpu_start = std::clock();
  const graft::Stopwatch encoding;
  const std::vector<Encoding> encodings = encode_all(tokenizer, texts, std::max(1, std::stoi(argv[3])));
  fmt::println(R"({{"load_seconds": {}, "seconds": {}, "cpu_seconds": {}}})", load_seconds, encoding.seconds(),
               static_cast<double>(std::clock() - cpu_start) / CLOCKS_PER_SEC);
  if (argc == 5) write_ids(argv[4], encodings);
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 2;
}
