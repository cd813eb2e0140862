#include "data/text_format.h"

#include <fmt/chrono.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <ctime>

#include "base/checksum.h"
#include "text/text_files.h"

namespace graft::data {
namespace {

using Clock = TextFormat::Clock;

// Finds whether a template prints the date or the time. It searches the source, since no sample chat reaches every
// branch. In doubt it answers kTime, which only turns the token cache off.
Clock clock_of(const std::optional<text::TemplateSource>& source) {
  if (!source || source->text.find("strftime_now") == std::string::npos) return Clock::kNone;
  const std::string_view text = source->text;
  for (size_t at = text.find('%'); at != std::string_view::npos; at = text.find('%', at + 1)) {
    if (at > 0 && text[at - 1] == '{') continue;  // A tag.
    const size_t code = text.find_first_not_of("-_^#0123456789EO", at + 1);
    if (code < text.size() && std::string_view("cfHIklMpPrRsSTX").find(text[code]) != std::string_view::npos)
      return Clock::kTime;
  }
  return Clock::kDate;
}

}  // namespace

std::string local_date() {
  const std::time_t now = std::time(nullptr);
  std::tm parts{};
  localtime_r(&now, &parts);
  return fmt::format("{:%F}", parts);
}

TextFormat::TextFormat(text::Tokenizer its_tokenizer, const text::TemplateFiles& templates,
                       std::vector<int32_t> model_stops)
    : tokenizer(std::move(its_tokenizer)),
      system(templates.system),
      stops(std::move(model_stops)),
      clock(std::max(clock_of(templates.standard), clock_of(templates.tool_use))),
      date(templates.date) {
  if (!templates.empty()) {
    chat_template.emplace(templates, tokenizer, stops);
    std::ranges::copy(chat_template->stop_tokens(), std::back_inserter(stops));
  }
  if (const std::optional<int32_t> eos = tokenizer.eos_id()) stops.push_back(*eos);
  std::ranges::sort(stops);
  stops.erase(std::unique(stops.begin(), stops.end()), stops.end());
  for (const int32_t id : stops) {
    if (id >= 0 && id < tokenizer.size() && tokenizer.is_added(id)) stop_texts.push_back(tokenizer.decode({id}));
  }
}

void TextFormat::note_files_in(const fs::path& folder) {
  uint64_t sum = checksum(fmt::to_string(fmt::join(stops, " ")), text::text_files_checksum(folder));
  // config.json counts too, because it can name the tokenizer's class.
  if (const fs::path config = folder / "config.json"; fs::exists(config)) sum = checksum(file_checksum(config), sum);
  files_checksum = sum;
}

}  // namespace graft::data
