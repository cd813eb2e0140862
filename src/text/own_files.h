// Keeps symbolic links in a model's folder from leaking the user's files. A cloned or unpacked model can link to any
// file, such as a key, and what is copied from it into a run or an export may be published.
#pragma once

#include <vector>

#include "base/files.h"

namespace graft::text {

// Whether `file`, with its links followed, is in `folder` or is a blob of a download cache.
bool is_own_file(const fs::path& folder, const fs::path& file);

// Lists the regular files that pass is_own_file, sorted, without hidden ones. It warns of each link that it leaves out.
std::vector<fs::path> own_files(const fs::path& folder, bool recursive);

// The tokenizer and template files that are copied with a model.
inline constexpr std::string_view kTextFiles[] = {
    "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "vocab.json",
    "merges.txt",     "tokenizer.model",       "chat_template.jinja",     "chat_template.json"};

// Throws an InputError if a tokenizer, template or generation config file fails is_own_file. Graft reads those, so they
// can't just be left out.
void check_text_links(const fs::path& folder);

}  // namespace graft::text
