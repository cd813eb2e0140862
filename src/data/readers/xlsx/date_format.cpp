// Shows a count of days in a format of dates and times: `d mmm yyyy`, `h:mm AM/PM` or `[h]:mm:ss.0`.
#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <cmath>
#include <ctime>

#include "data/readers/xlsx/cell_format.h"

namespace graft::data {
namespace {

constexpr int64_t kSecondsPerDay = 86400;
constexpr double kDaysToYear10000 = 2958466;
constexpr int64_t kFalseLeapDay = 60;  // Workbooks count a 29 February 1900 that did not exist.

constexpr std::array<std::string_view, 12> kMonthNames = {"January",   "February", "March",    "April",
                                                          "May",       "June",     "July",     "August",
                                                          "September", "October",  "November", "December"};
constexpr std::array<std::string_view, 7> kDayNames = {"Sunday",   "Monday", "Tuesday", "Wednesday",
                                                       "Thursday", "Friday", "Saturday"};

// Returns the serial number of 1 January 1970. It is one less when converting a date before the false leap day.
int64_t unix_epoch_day(bool from_1904, bool is_before_leap_day) {
  return from_1904 ? 24107 : is_before_leap_day ? 25568 : 25569;
}

class DateWriter {
 public:
  DateWriter(const FormatSection& section, double days, bool from_1904) : section_(section), from_1904_(from_1904) {
    // The time is rounded to the fraction of a second that is shown. Larger units are truncated, as on a clock.
    places_ = std::ranges::count(section.tokens, Kind::kDigit, &FormatToken::kind);
    const int64_t ticks_per_second = std::llround(std::pow(10, std::min<int64_t>(places_, kMostPlaces)));
    const int64_t ticks = std::llround(days * kSecondsPerDay * ticks_per_second);
    seconds_ = ticks / ticks_per_second;
    fraction_ = fmt::format("{:0{}}", ticks % ticks_per_second, places_);
  }

  std::optional<std::string> write() const {
    if (places_ > kMostPlaces) return std::nullopt;
    std::string shown;
    size_t digits_shown = 0;
    for (size_t at = 0; at < section_.tokens.size(); ++at) {
      const FormatToken& token = section_.tokens[at];
      if (token.kind == Kind::kDate) {
        const std::optional<std::string> part = is_time(at) ? time_part(token.text) : date_part(token.text);
        if (!part) return std::nullopt;
        shown += *part;
      } else if (token.kind == Kind::kElapsed) {
        shown += fmt::format("{:0{}}", seconds_ / seconds_in(token.text[0]), token.text.size());
      } else if (token.kind == Kind::kHalfDay) {
        if (!section_.is_english) return std::nullopt;
        const bool is_morning = seconds_ % kSecondsPerDay < kSecondsPerDay / 2;
        shown += token.text.size() == 3 ? token.text.substr(is_morning ? 0 : 2, 1) : is_morning ? "AM" : "PM";
      } else if (token.kind == Kind::kDigit) {
        if (token.text != "0" || !section_.has(Kind::kPoint)) return std::nullopt;
        shown += fraction_[digits_shown++];
      } else if (token.kind == Kind::kGeneral || token.kind == Kind::kExponent) {
        return std::nullopt;
      } else {
        shown += token.text;
      }
    }
    return shown;
  }

 private:
  using Kind = FormatToken::Kind;
  static constexpr int64_t kMostPlaces = 3;

  static int64_t seconds_in(char unit) { return unit == 'h' ? 3600 : unit == 'm' ? 60 : 1; }

  // Returns the letter of the nearest part of a date or time in that direction, or 0.
  char neighbour(int64_t at, int64_t direction) const {
    for (at += direction; at >= 0 && at < std::ssize(section_.tokens); at += direction) {
      const FormatToken& token = section_.tokens[at];
      if (token.kind == Kind::kDate || token.kind == Kind::kElapsed) return token.text[0];
    }
    return 0;
  }

  // `m` and `mm` are minutes after hours or before seconds, and otherwise the month.
  bool is_time(size_t at) const {
    const std::string& code = section_.tokens[at].text;
    if (code[0] != 'm') return code[0] == 'h' || code[0] == 's';
    return code.size() <= 2 && (neighbour(at, -1) == 'h' || neighbour(at, 1) == 's');
  }

  std::string time_part(std::string_view code) const {
    int64_t value = seconds_ / seconds_in(code[0]) % (code[0] == 'h' ? 24 : 60);
    if (code[0] == 'h' && section_.has(Kind::kHalfDay)) value = (value + 11) % 12 + 1;
    return fmt::format("{:0{}}", value, std::min<size_t>(code.size(), 2));
  }

  std::optional<std::string> date_part(std::string_view code) const {
    namespace chrono = std::chrono;
    const int64_t day = seconds_ / kSecondsPerDay;
    if (!from_1904_ && (day == 0 || day == kFalseLeapDay)) return std::nullopt;
    const chrono::sys_days instant{chrono::days(day - unix_epoch_day(from_1904_, day < kFalseLeapDay))};
    const chrono::year_month_day date(instant);
    const int year = static_cast<int>(date.year());
    if (code[0] == 'y') return code.size() <= 2 ? fmt::format("{:02}", year % 100) : std::to_string(year);
    const bool is_month = code[0] == 'm';
    const unsigned number = is_month ? static_cast<unsigned>(date.month()) : static_cast<unsigned>(date.day());
    if (code.size() <= 2) return fmt::format("{:0{}}", number, code.size());
    if (!section_.is_english) return std::nullopt;
    const std::string_view name = is_month ? kMonthNames[number - 1] : kDayNames[chrono::weekday(instant).c_encoding()];
    return std::string(code.size() == 3 ? name.substr(0, 3) : code == "mmmmm" ? name.substr(0, 1) : name);
  }

  const FormatSection& section_;
  bool from_1904_;
  int64_t places_ = 0;
  int64_t seconds_ = 0;
  std::string fraction_;
};

}  // namespace

std::optional<std::string> format_date(const FormatSection& section, double days, bool from_1904) {
  if (days < 0 || days >= kDaysToYear10000) return std::nullopt;  // A sheet shows ####.
  return DateWriter(section, days, from_1904).write();
}

std::optional<double> days_of_iso_date(const std::string& text, bool from_1904) {
  for (const std::string_view form : {"%Y-%m-%dT%H:%M:%S", "%Y-%m-%d", "%H:%M:%S"}) {
    std::tm parts{.tm_mday = 1, .tm_year = 70};
    const char* rest = strptime(text.c_str(), std::string(form).c_str(), &parts);
    if (rest == nullptr) continue;
    const double seconds = static_cast<double>(timegm(&parts)) + (*rest == '.' ? std::strtod(rest, nullptr) : 0);
    const int64_t epoch = form.starts_with("%Y") ? unix_epoch_day(from_1904, /*is_before_leap_day=*/false) : 0;
    return epoch + seconds / kSecondsPerDay;
  }
  return std::nullopt;
}

}  // namespace graft::data
