// Each command takes the arguments after its name and returns the exit status.
#pragma once

#include "cli/arguments.h"

namespace graft::cli {

int train_command(Arguments arguments);
int pretrain_command(Arguments arguments);
int data_command(Arguments arguments);
int eval_command(Arguments arguments);
int generate_command(Arguments arguments);
int export_command(Arguments arguments);
int corpus_command(Arguments arguments);
int serve_command(Arguments arguments);
int doctor_command(Arguments arguments);
int fetch_command(Arguments arguments);
int job_command(Arguments arguments);
int runtime_command(Arguments arguments);
int report_command(Arguments arguments);
int completion_command(Arguments arguments);

}  // namespace graft::cli
