// Which of a repository's files are needed.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "hub/address.h"
#include "hub/hub.h"

namespace graft::hub {

struct Contents {
  std::vector<std::string> paths;  // These are sorted.
  // This is false if another tool cached files without a listing. `paths` then has only the files that it fetched.
  bool listed = true;
  std::function<std::string(const std::string& path)> read;
};

struct Selection {
  std::vector<std::string> paths;
  std::string note;  // A warning for the user, who might have expected other files.
};

// Whether a glob matches the path or a folder above it. `**` stands for any number of folders.
bool path_matches(std::string_view pattern, std::string_view path);

// Throws an InputError if `contents` may lack some of the repository's files.
void check_listed(const Address& address, const Contents& contents);

// These throw an InputError if the contents don't hold what is needed. data/sources/ selects the files to train on.
Selection select_model_files(const Address& address, const Contents& contents, ModelFiles files);
// These select a copy for other programs to read too. A model's copy includes original/tokenizer.model, and a data
// set's includes every split and format.
Selection select_model_copy(const Address& address, const Contents& contents, ModelFiles files);
Selection select_data_copy(const Address& address, const Contents& contents);

}  // namespace graft::hub
