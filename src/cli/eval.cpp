#include "cli/commands.h"
#include "cli/printing.h"
#include "workflows/evaluate/evaluate.h"

namespace graft::cli {

int eval_command(Arguments arguments) {
  workflows::EvaluateSpec spec;
  bool json = false;
  const Usage usage{"eval", "Scores a model beside its base, and shows the rows that it does worst on.",
                    "graft eval --adapter runs/first --data test.jsonl --generate",
                    "adapter model data generate output worst no-base"};
  if (!parse_options(usage, with_option(spec.options(), json_switch(json), "device"), arguments)) return 0;
  print_report(workflows::evaluate(spec), json);
  return 0;
}

}  // namespace graft::cli
