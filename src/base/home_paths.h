// Paths in what is made to be published. A home folder's name tells who made it, and where.
#pragma once

#include <string>

namespace graft {

// The text with ~ in place of $HOME, and of anyone's home in the usual places: /home/NAME, /Users/NAME and /root.
std::string without_home_folders(const std::string& text);

// A model's name for a stranger. Of a local folder that is its last part, or owner/name if it is in the hub's cache.
std::string public_model_name(const std::string& name);

}  // namespace graft
