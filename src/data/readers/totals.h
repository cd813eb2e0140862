// Finds the row of totals that a spreadsheet often has below its data, and which must not be trained on.
#pragma once

#include <array>
#include <optional>
#include <span>
#include <string>
#include <vector>

namespace graft::data {

class TotalsFinder {
 public:
  // Takes each row in turn. If it is a row of totals, returns a column in which it holds the sum of the rows above.
  // A sum alone could be chance, as in ids 1, 2, 3. So the row must also have a word such as "Total", or else be the
  // last, under a column of three or more smaller numbers and nothing else.
  std::optional<size_t> take(std::span<const std::string> cells, bool is_last);

 private:
  struct Sum {
    double value = 0;
    double rounding = 0;  // The most by which showing the terms rounded can have moved the sum.
    double largest = 0;   // The largest absolute value among the terms.
    int64_t terms = 0;    // The number of terms that aren't zero.
  };
  // Whether the decimal mark is a point or a comma isn't known, so each sum is kept for both.
  struct ColumnSums {
    std::array<Sum, 2> whole;
    std::array<Sum, 2> since_subtotal;
    bool has_text = false;
  };

  std::vector<ColumnSums> columns_;
};

}  // namespace graft::data
