// Tokenises text into Megatron's indexed format, for pretraining.
#pragma once

#include "options/option.h"
#include "workflows/report.h"
#include "workflows/stop.h"

namespace graft::workflows {

struct CorpusSpec {
  std::string tokenizer;
  std::vector<std::string> data;
  std::string output;
  std::string column = "text";
  std::string encoding;
  bool append_eod = false;
  std::optional<int64_t> threads;

  Options options();
};

// If it is asked to stop, it writes nothing.
Outcome build_corpus(const CorpusSpec& spec, const ListenForStop& listen_for_stop);

}  // namespace graft::workflows
