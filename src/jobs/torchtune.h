// What Kubeflow's controller and webhook do with a job whose command is `tune run`.
#pragma once

#include "jobs/submission.h"

namespace graft::jobs {

bool is_tune_job(const Submission& submission);
void validate_tune_job(const Submission& submission);

// Returns the command that the controller builds, without the job's `args`. `head` is the first node's HOST:PORT.
Words tune_command(const Submission& submission, const std::string& head);

}  // namespace graft::jobs
