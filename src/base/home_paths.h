// Hides home folders in files that may be published, since such a path reveals a user's name.
#pragma once

#include <string>
#include <string_view>

namespace graft {

// Returns the length of the home folder that `text` starts with, or 0. A run may have come from another user, so that
// is not only $HOME, but also /home/NAME, /Users/NAME and /root.
size_t home_folder_length(std::string_view text);

// Returns the text with ~ in place of each home folder.
std::string without_home_folders(const std::string& text);

// Returns a model's name for publishing: a local folder's last component, or owner/name if it is in the hub's cache.
std::string public_model_name(const std::string& name);

}  // namespace graft
