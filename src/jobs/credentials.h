// Finds credentials in the words of a command, which a TrainJob would show to all who may read it.
#pragma once

#include "jobs/document.h"

namespace graft::jobs {

// An address with a password, as in "https://user:password@host/simple", or with a query, as a signed one has.
bool has_url_credentials(std::string_view text);

// Where the part of `word` starts that may hold a credential, or npos. That is after the `=` of "--name=value", so the
// name stays readable, and otherwise 0. `previous` is the word before it, and `secrets` are the job's known values.
// It errs towards finding one: a word that goes in the Secret needlessly still reaches the program unchanged.
size_t credential_start(std::string_view word, std::string_view previous, const Pairs& secrets);

}  // namespace graft::jobs
