#pragma once

#include <fcntl.h>

#include <cstdio>
#include <ctime>

#include "base/error.h"
#include "frontends/torchtune/config/recipe.h"
#include "frontends/torchtune/config/yaml.h"

namespace graft::torchtune {

// Writes the lines of torchtune's DiskLogger or StdoutLogger.
class MetricLog {
 public:
  explicit MetricLog(const Recipe& recipe) {
    if (!recipe.log_dir) return;
    fs::create_directories(*recipe.log_dir);
    const fs::path path = *recipe.log_dir / recipe.log_name.value_or(fmt::format("log_{}.txt", std::time(nullptr)));
    file_.emplace(path, O_WRONLY | O_CREAT | O_APPEND);
    print(fmt::format("Writing logs to {}\n", path.string()));
  }

  void write(int64_t step, const Json& values) {
    std::string line = fmt::format("Step {} | ", step);
    for (const auto& [name, value] : values.items()) line += fmt::format("{}:{} ", name, python_text(value));
    file_ ? file_->write(line + "\n") : print(line + "\n");
  }

 private:
  // A terminal that has gone must not keep the run from saving its state, so a failure isn't thrown.
  static void print(std::string_view text) {
    std::fwrite(text.data(), 1, text.size(), stdout);
    std::fflush(stdout);
  }

  std::optional<File> file_;
};

}  // namespace graft::torchtune
