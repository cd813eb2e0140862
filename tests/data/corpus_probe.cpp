// Reads a list of corpus requests as JSON, and prints each one's three splits in full.
#include <iostream>

#include "base/json.h"
#include "data/corpus/samples.h"

namespace {

using graft::Json;

Json all_samples(const graft::data::CorpusSamples& samples) {
  Json list = Json::array();
  for (int64_t index = 0; index < samples.size(); ++index) list.push_back(samples[index]);
  return list;
}

}  // namespace

int main() try {
  for (const Json& request : Json::parse(std::cin)) {
    const graft::data::Corpus corpus = graft::data::open_corpus({.data_path = request.at("data_path"),
                                                                 .split = request.at("split"),
                                                                 .sequence_length = request.at("seq_length"),
                                                                 .vocabulary = request.at("vocabulary"),
                                                                 .seed = request.at("seed"),
                                                                 .samples = request.at("samples")});
    std::cout << Json::array({all_samples(corpus.training), all_samples(corpus.validation), all_samples(corpus.test)})
              << '\n';
  }
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
