#include "cli/commands.h"
#include "cli/printing.h"
#include "workflows/evaluate.h"

namespace graft::cli {

int eval_command(Arguments arguments) {
  workflows::EvaluateSpec spec;
  bool json = false;
  const Usage usage{"eval", "Measures the mean loss over the data's trained tokens.",
                    "graft eval --adapter runs/first --data test.jsonl --generate"};
  if (!parse_options(usage, with_option(spec.options(), json_switch(json), "device"), arguments)) return 0;
  print_report(workflows::evaluate(spec), json);
  return 0;
}

}  // namespace graft::cli
