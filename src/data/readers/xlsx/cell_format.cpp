#include "data/readers/xlsx/cell_format.h"

#include <algorithm>
#include <cmath>

#include "data/names.h"

namespace graft::data {
namespace {

bool meets_condition(const FormatSection& section, double value) {
  const char relation = value < section.bound ? '<' : value > section.bound ? '>' : '=';
  return section.comparison.empty() || section.comparison.find(relation) != std::string::npos;
}

// Returns null if no section is sure to apply. Without conditions, the sections are for positive, negative and zero
// values.
const FormatSection* section_for(const std::vector<FormatSection>& sections, double value) {
  if (std::ranges::all_of(sections, &std::string::empty, &FormatSection::comparison)) {
    const size_t index = value < 0 ? 1 : value == 0 ? 2 : 0;
    return &sections[index < sections.size() ? index : 0];
  }
  // Spreadsheets disagree on the minus sign under a condition.
  if (value < 0 || sections[0].comparison.empty()) return nullptr;
  if (meets_condition(sections[0], value)) return sections.data();
  // The second of three sections is still for negative values, unless it has a condition of its own.
  const size_t next = sections.size() > 2 && sections[1].comparison.empty() ? 2 : 1;
  for (size_t index = next; index < sections.size(); ++index) {
    if (meets_condition(sections[index], value)) return &sections[index];
  }
  return nullptr;
}

}  // namespace

CellFormat::CellFormat(std::string_view code, bool from_1904)
    : code_(code), from_1904_(from_1904), number_sections_(parse_format_code(code)) {
  if (!number_sections_.back().has(FormatToken::Kind::kText)) return;
  text_section_ = std::move(number_sections_.back());
  number_sections_.pop_back();
  if (number_sections_.empty()) number_sections_ = parse_format_code("General");
}

std::optional<std::string> CellFormat::show_number(double value) const {
  using Kind = FormatToken::Kind;
  const FormatSection* section = section_for(number_sections_, value);
  if (section == nullptr || !section->is_supported || !std::isfinite(value)) return std::nullopt;
  const bool is_date = section->has(Kind::kDate) || section->has(Kind::kElapsed) || section->has(Kind::kHalfDay);
  const std::optional<std::string> padded =
      is_date ? format_date(*section, value, from_1904_) : format_digits(*section, std::abs(value));
  if (!padded || trimmed(*padded).empty()) return std::nullopt;
  // A section for negative values writes its own sign, and a value that rounds to zero gets none.
  const bool has_minus = value < 0 && section == number_sections_.data() && padded != format_digits(*section, 0);
  return (has_minus ? "-" : "") + std::string(trimmed(*padded));
}

std::string CellFormat::show_text(std::string_view text) const {
  if (!text_section_ || text.empty()) return std::string(text);
  const auto is_padding = [](const FormatToken& token) { return trimmed(token.text).empty(); };
  const std::vector<FormatToken>& tokens = text_section_->tokens;
  const auto end = std::find_if_not(tokens.rbegin(), tokens.rend(), is_padding).base();
  std::string shown;
  for (auto token = std::ranges::find_if_not(tokens, is_padding); token != end; ++token) {
    shown += token->kind == FormatToken::Kind::kText ? text : std::string_view(token->text);
  }
  return shown;
}

bool CellFormat::is_regional() const { return code_.starts_with("[$-x-sys") || code_.starts_with("[$-F"); }

}  // namespace graft::data
