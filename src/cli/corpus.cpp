#include "cli/commands.h"
#include "cli/interrupt.h"
#include "cli/printing.h"
#include "workflows/build_corpus.h"

namespace graft::cli {

int corpus_command(Arguments arguments) {
  workflows::CorpusSpec spec;
  bool json = false;
  const Options options = with_option(spec.options(), json_switch(json, "Print the files' names and counts as JSON"));
  const Usage usage{"corpus", "Tokenizes text into Megatron's indexed format, for `graft pretrain`.",
                    "graft corpus --tokenizer openai-community/gpt2 --data texts.jsonl --output texts --append-eod"};
  if (!parse_options(usage, options, arguments)) return 0;
  return print_outcome(workflows::build_corpus(spec, signal_listener()), json);
}

}  // namespace graft::cli
