// Chooses and downloads the data files of a repository on the hub, or of a folder in S3.
#pragma once

#include "data/sources/splits.h"
#include "hub/selection.h"

namespace graft::data {

// Throws an InputError if the contents hold no data for the split.
hub::Selection select_data_files(const hub::Address& address, const hub::Contents& contents, Split split);

// Takes `hf://owner/name[@revision][/path]` or `s3://bucket[/path]`, and returns the local copies of the data files at
// or under that path or glob, sorted.
std::vector<fs::path> fetch_data(const std::string& uri, Split split);

}  // namespace graft::data
