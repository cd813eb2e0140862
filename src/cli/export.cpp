#include "workflows/export/export.h"
#include "cli/commands.h"
#include "cli/interrupt.h"
#include "cli/positional.h"
#include "cli/printing.h"

namespace graft::cli {

int export_command(Arguments arguments) {
  workflows::ExportSpec spec;
  bool json = false;
  const Options options = with_option(spec.options(), json_switch(json), "model");
  const Usage usage{"export", "Converts RUN, which is short for --adapter RUN, for transformers, vLLM or llama.cpp.",
                    "graft export runs/first --to merged --output models/first", "adapter to output merge dtype"};
  if (!parse_options(usage, options, with_positional_as("adapter", arguments, options))) return 0;
  print_report(workflows::export_run(spec, signal_listener()), json);
  return 0;
}

}  // namespace graft::cli
