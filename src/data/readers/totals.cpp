#include "data/readers/totals.h"

#include <algorithm>
#include <cmath>

#include "data/names.h"

namespace graft::data {
namespace {

constexpr std::string_view kDecimalMarks = ".,";
constexpr std::string_view kDecimalDigits = "0123456789";
constexpr size_t kLongestAmount = 32;
constexpr size_t kLongestLabel = 40;

struct Amount {
  double value = 0;
  double last_place = 1;  // The value of the last digit's place: 0.01 for "3.50".
};

// Reads "7", "-$1,234.50", "(12)", "15%" or "1 234,5 EUR": one number, with at most a sign and a short unit around it.
std::optional<Amount> parse_amount(std::string_view cell, char decimal_mark) {
  constexpr size_t kLongestUnit = 5;
  if (cell.size() > kLongestAmount) return std::nullopt;
  const size_t first = cell.find_first_of(kDecimalDigits);
  const size_t last = cell.find_last_of(kDecimalDigits);
  if (first > kLongestUnit || cell.size() - last - 1 > kLongestUnit) return std::nullopt;
  Amount amount;
  bool in_fraction = false;
  for (const char letter : cell.substr(first, last + 1 - first)) {
    if (letter >= '0' && letter <= '9') {
      amount.value = amount.value * 10 + (letter - '0');
      if (in_fraction) amount.last_place /= 10;
    } else if (in_fraction || std::string_view(".,' \u00A0\u202F").find(letter) == std::string_view::npos) {
      return std::nullopt;
    } else {
      in_fraction = letter == decimal_mark;
    }
  }
  const bool is_negative = cell.substr(0, first).find_first_of("-(") != std::string_view::npos;
  amount.value *= is_negative ? -amount.last_place : amount.last_place;
  return amount;
}

bool is_question(const std::string& cell) { return trimmed(cell).ends_with('?'); }

// Matches labels such as "Total", "Grand total:" and "Summe 2024".
bool is_totals_label(const std::string& cell) {
  const auto is_label = [](std::string_view word) {
    return is_one_of(
        word, {"total",    "totals", "subtotal",    "sum",    "altogether", "overall", "summe", "gesamt", "totaal",
               "ergebnis", "totale", "gesamtsumme", "totaux", "somme",      "suma",    "summa", "razem",  "celkem",
               "toplam",   "Итого",  "Всего",       "合計",   "合计",       "总计",    "합계"});
  };
  if (cell.size() > kLongestLabel || is_question(cell)) return false;
  std::string_view text = trimmed(cell);
  if (text.ends_with(':')) text = trimmed(text.substr(0, text.size() - 1));
  // A longer phrase, such as "Sum of 3 and 4", may well be a prompt.
  if (std::ranges::count(text, ' ') > 1) return false;
  return is_label(text.substr(0, text.find(' '))) || is_label(text.substr(text.rfind(' ') + 1));
}

}  // namespace

std::optional<size_t> TotalsFinder::take(std::span<const std::string> cells, bool is_last) {
  constexpr int64_t kFewestTermsWithoutLabel = 3;
  columns_.resize(std::max(columns_.size(), cells.size()));
  const bool has_label = std::ranges::any_of(cells, is_totals_label);
  const bool may_be_unlabelled = is_last && std::ranges::none_of(cells, is_question);

  const auto is_sum = [&](const Amount& amount, const Sum& sum, bool has_text) {
    const double difference = std::abs(amount.value - sum.value) - 1e-12 * std::abs(sum.value);
    if (has_label) return sum.terms > 0 && difference <= (sum.rounding > 0 ? sum.rounding + amount.last_place / 2 : 0);
    return !has_text && sum.terms >= kFewestTermsWithoutLabel && std::abs(amount.value) > sum.largest &&
           difference <= 0;
  };
  for (size_t column = 0; column < cells.size() && (has_label || may_be_unlabelled); ++column) {
    const ColumnSums& sums = columns_[column];
    for (size_t mark = 0; mark < kDecimalMarks.size(); ++mark) {
      const std::optional<Amount> amount = parse_amount(cells[column], kDecimalMarks[mark]);
      if (!amount) continue;
      if (is_sum(*amount, sums.whole[mark], sums.has_text) ||
          is_sum(*amount, sums.since_subtotal[mark], sums.has_text)) {
        for (ColumnSums& each : columns_) each.since_subtotal = {};
        return column;
      }
    }
  }

  for (size_t column = 0; column < cells.size(); ++column) {
    ColumnSums& sums = columns_[column];
    bool is_number = false;
    for (size_t mark = 0; mark < kDecimalMarks.size(); ++mark) {
      const std::optional<Amount> amount = parse_amount(cells[column], kDecimalMarks[mark]);
      if (!amount) continue;
      is_number = true;
      for (Sum* sum : {&sums.whole[mark], &sums.since_subtotal[mark]}) {
        sum->value += amount->value;
        sum->rounding += amount->last_place < 1 ? amount->last_place / 2 : 0;
        sum->largest = std::max(sum->largest, std::abs(amount->value));
        sum->terms += amount->value != 0 ? 1 : 0;
      }
    }
    sums.has_text |= !is_number && !trimmed(cells[column]).empty();
  }
  return std::nullopt;
}

}  // namespace graft::data
