#include "base/error.h"
#include "base/log.h"
#include "cli/commands.h"
#include "cli/positional.h"
#include "report/page.h"
#include "workflows/evaluate/samples.h"

namespace graft::cli {

int report_command(Arguments arguments) {
  std::vector<std::string> folders;
  std::string output;
  int64_t samples = 3;
  const Options options = {
      {.name = "runs", .target = &folders, .help = "The runs' folders", .placeholder = "DIR", .required = true},
      {.name = "output", .target = &output, .help = "The page to write (default: report.html)", .placeholder = "FILE"},
      {.name = "samples",
       .target = &samples,
       .help = "Rows of each run's data to show, with the replies before and after training; 0 loads no model",
       .placeholder = "N",
       .below = 1000}};
  const Usage usage{"report",
                    "Draws RUN..., which is short for --runs RUN..., as one HTML page of curves, replies and settings.",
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
  for (size_t i = 0; i < runs.size(); ++i) {
    try {
      runs[i].samples = workflows::sample_replies(folders[i], samples, {});
    } catch (const Error& error) {
      log::info("the page has no sample replies of {}: {}", folders[i], error.what());
    }
  }
  fs::create_directories(fs::absolute(output).parent_path());
  write_file(output, report::draw_page(runs));
  fmt::print("{}\n", output);
  return 0;
}

}  // namespace graft::cli
