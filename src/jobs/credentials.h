// Finds credentials in the words of a command, which a TrainJob would show to all who may read it.
#pragma once

#include "jobs/document.h"

namespace graft::jobs {

// Whether the text has a URL with a password, as in "https://user:password@host/simple", or with a query, which may be
// a signature.
bool has_url_credentials(std::string_view text);

// Returns the offset in `word` at which a possible credential starts, or npos. That is after the `=` of "--name=value",
// so the name stays readable, and otherwise 0. `previous` is the word before it, and `secrets` are the job's known
// values. It errs towards finding one: a word that goes in the Secret needlessly still reaches the program unchanged.
size_t credential_start(std::string_view word, std::string_view previous, const Pairs& secrets);

}  // namespace graft::jobs
