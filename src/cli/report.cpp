#include "base/error.h"
#include "cli/commands.h"
#include "cli/positional.h"
#include "report/page.h"

namespace graft::cli {

int report_command(Arguments arguments) {
  std::vector<std::string> folders;
  std::string output;
  const Options options = {
      {.name = "runs", .target = &folders, .help = "The runs' folders", .placeholder = "DIR", .required = true},
      {.name = "output", .target = &output, .help = "The page to write (default: report.html)", .placeholder = "FILE"}};
  const Usage usage{"report",
                    "Draws RUN..., which is short for --runs RUN..., as one HTML page of curves and settings.",
                    "graft report runs/first runs/second --output report.html"};
  std::vector<std::string> words(arguments.begin(), arguments.end());
  for (size_t i = 0; i < arguments.size(); ++i) words = with_positional_as("runs", words, options);
  if (!parse_options(usage, options, words)) return 0;
  if (output.empty()) {
    output = "report.html";
    if (fs::exists(output) && !report::is_page(read_file(output)))
      throw InputError("report.html is here already, and isn't one of Graft's; give the page a name with --output");
  }
  // The page replaces the file, which must not be a run's own or a device.
  if (const fs::path ending = fs::path(output).extension(); ending != ".html" && ending != ".htm")
    throw InputError("--output {}: must be a file whose name ends in .html", output);

  std::vector<report::History> runs(folders.size());
  std::ranges::transform(folders, runs.begin(), report::History::read);
  fs::create_directories(fs::absolute(output).parent_path());
  write_file(output, report::draw_page(runs));
  fmt::print("{}\n", output);
  return 0;
}

}  // namespace graft::cli
