// Paths in what is made to be published. A home folder's name tells who made it, and where.
#pragma once

#include <string>
#include <string_view>

namespace graft {

// The length of the home folder that `text` opens with, or 0. That is $HOME, or anyone's in the usual places, since a
// run may have been handed over: /home/NAME, /Users/NAME and /root.
size_t home_folder_length(std::string_view text);

// The text with ~ in place of each of those.
std::string without_home_folders(const std::string& text);

// A model's name for a stranger. Of a local folder that is its last part, or owner/name if it is in the hub's cache.
std::string public_model_name(const std::string& name);

}  // namespace graft
