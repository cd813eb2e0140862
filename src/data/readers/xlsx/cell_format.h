// What a sheet shows for a cell's value: 0.15 in the format `0%` is "15%".
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "data/readers/xlsx/format_code.h"

namespace graft::data {

class CellFormat {
 public:
  // `from_1904` is the workbook's choice of the day from which dates count.
  CellFormat(std::string_view code, bool from_1904);

  // Formats as an English locale does, with a decimal point and commas between thousands, but without alignment
  // padding. Returns nothing if the result would be a guess, or if the format hides the number.
  std::optional<std::string> show_number(double value) const;
  std::string show_text(std::string_view text) const;

  const std::string& code() const { return code_; }
  // Whether it is the date format of whoever opens the workbook, which the file doesn't hold.
  bool is_regional() const;

 private:
  std::string code_;
  bool from_1904_;
  std::vector<FormatSection> number_sections_;
  std::optional<FormatSection> text_section_;
};

// These format a value that isn't negative, by a section of digits and by a section of date or time codes.
std::optional<std::string> format_digits(const FormatSection& section, double value);
std::optional<std::string> format_date(const FormatSection& section, double days, bool from_1904);

// Returns the serial date, in days, for a cell that stores "2024-03-01", "2024-03-01T12:30:00" or "12:30:00".
std::optional<double> days_of_iso_date(const std::string& text, bool from_1904);

}  // namespace graft::data
