#pragma once

#include <functional>
#include <string>

#include "base/log.h"

namespace graft::data {

// A note or a warning about how a file was read. Its text starts with the file's name.
struct Notice {
  bool is_warning = false;
  std::string text;
};

using Notify = std::function<void(Notice)>;

inline void log_notice(const Notice& notice) {
  notice.is_warning ? log::warn("{}", notice.text) : log::info("{}", notice.text);
}

}  // namespace graft::data
