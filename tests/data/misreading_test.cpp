// Files that could be read as something other than what their author sees.
#include <random>

#include "data/fixture.h"
#include "data/readers/xlsx/cell_format.h"

namespace graft::data {
namespace {

using std::string_literals::operator""s;

class Misreading : public DataTest {
 protected:
  // The rows of a file, and in the place of a bad one its message.
  std::vector<Json> rows_of(const std::string& name, const std::string& bytes, ReadOptions reading = {}) const {
    std::ofstream(folder.path() / name) << bytes;
    reading.is_known = [](std::string_view column) { return column == "q" || column == "a"; };
    const auto reader = open_rows(folder.path() / name, reading, [](const Notice&) {});
    std::vector<Json> rows;
    while (true) {
      try {
        std::optional<Row> row = reader->next();
        if (!row) return rows;
        rows.push_back(std::move(row->columns));
      } catch (const BadRow& error) {
        rows.emplace_back(error.what());
      }
    }
  }
  auto reading(const std::string& name, const std::string& bytes, const ReadOptions& options = {}) const {
    return [=, this] { rows_of(name, bytes, options); };
  }
  // Empty unless a row of the table is bad.
  std::string fault_of(const std::string& table) const {
    for (const Json& row : rows_of("d.csv", table)) {
      if (row.is_string()) return row;
    }
    return "";
  }
};

TEST_F(Misreading, AnEncodingIsNamedAndNeverGuessed) {
  const std::vector<std::array<std::string, 3>> cases = {{"windows-1250",
                                                          "\xD8"
                                                          "eka",
                                                          "Řeka"},
                                                         {"windows-1252",
                                                          "\xD8"
                                                          "eka \x80",
                                                          "Øeka €"},
                                                         {"KOI8-R", "\xC4\xC1", "да"},
                                                         {"cp932", "\x95\x5C", "表"},
                                                         {"windows-1258", "\xEA", "ê"}};
  for (const auto& [encoding, bytes, text] : cases) {
    const Json expected{{"q", "x"}, {"a", text}};
    EXPECT_THAT(reading("d.csv", "q,a\nx," + bytes), refused_with("d.csv:2: the text is not UTF-8"));
    EXPECT_THAT(reading("d.txt", bytes), refused_with("--encoding"));
    const std::string json = R"({"q": "x", "a": ")" + bytes + "\"}";
    EXPECT_THAT(rows_of("d.jsonl", json).at(0).dump(), HasSubstr("--encoding"));
    EXPECT_THAT(rows_of("d.csv", "q,a\nx," + bytes, {.encoding = encoding}), ElementsAre(expected));
    EXPECT_THAT(rows_of("d.jsonl", json, {.encoding = encoding}), ElementsAre(expected));
    EXPECT_EQ(rows_of("d.txt", bytes, {.encoding = encoding}).at(0)["text"], text);
  }
  EXPECT_THAT(reading("d.csv", "q\n\xE9", {.has_encoding_flag = false}), ::testing::Not(refused_with("--encoding")));
  EXPECT_THAT(reading("d.csv", "q\nx\n\x81", {.encoding = "cp1252"}), refused_with("d.csv:3: not valid cp1252"));
  for (const char* name : {"windows-12500", "cp1252//IGNORE"}) {
    EXPECT_THAT(reading("d.csv", "q\nx", {.encoding = name}), refused_with("is not the name of an encoding"));
  }
}

TEST_F(Misreading, TheNamedEncodingIsOnlyForTextThatIsNeitherUtf8NorMarked) {
  for (const std::string& bytes : {"é"s, "\xEF\xBB\xBFé"s, "\xFF\xFE\xE9\0"s, "\xFE\xFF\0\xE9"s,
                                   "\xFF\xFE\0\0\xE9\0\0\0"s, "\0\0\xFE\xFF\0\0\0\xE9"s}) {
    EXPECT_EQ(rows_of("d.txt", bytes, {.encoding = "windows-1251"}).at(0)["text"], "é");
  }
  EXPECT_THAT(reading("d.txt", "h\0i\0"s), refused_with("--encoding"));
  EXPECT_EQ(rows_of("d.txt", "h\0i\0"s, {.encoding = "utf-16le"}).at(0)["text"], "hi");
  EXPECT_EQ(rows_of("d.txt", "\x1B$BI=\x1B(B", {.encoding = "iso-2022-jp"}).at(0)["text"], "表");
}

TEST_F(Misreading, ALongTextComesBackWholeFromItsParts) {
  std::mt19937 random(5);
  const std::vector<std::vector<std::string>> alphabets = {{"word ", "é", "\n", "\n\n"}, {"word ", "é"}, {"é", "😀"}};
  for (const std::vector<std::string>& pieces : alphabets) {
    std::string text;
    std::string saved;
    while (text.size() < 1'200'000) {
      const std::string& piece = pieces[random() % pieces.size()];
      text += piece;
      for (const char letter : piece) saved += letter == '\n' ? "\r\n" : std::string{letter};
    }
    const auto reader = open_rows(folder.write("d.txt", saved), {.is_known = [](std::string_view) { return false; }});
    std::string joined;
    while (const std::optional<Row> row = reader->next()) {
      EXPECT_LT(row->columns.dump().size(), 800'000);  // dump() throws if a character was cut.
      joined += row->columns["text"].get<std::string>();
      EXPECT_EQ(row->is_continued, joined.size() < text.size());
    }
    EXPECT_TRUE(joined == text);
  }
}

TEST_F(Misreading, TextUnderNoNameIsABadRowButAnIndexIsNot) {
  EXPECT_THAT(fault_of("q,a,\nx,red, green"), HasSubstr("d.csv:2: \"green\" is in column 3, which has no name"));
  EXPECT_THAT(fault_of("q,,a\nx,7,y"), HasSubstr("column 2"));
  EXPECT_THAT(fault_of(",q,a\nA passage,x,y"), HasSubstr("column 1"));
  EXPECT_THAT(fault_of("subject,body,\nx,y,z"), HasSubstr("--skip-bad-rows"));
  EXPECT_THAT(fault_of("subject,body\nx,y,z"), HasSubstr("has 3 cells"));
  EXPECT_EQ(fault_of(",,q,a,\n0,2024-03-01,x,y, \n"), "");
}

TEST_F(Misreading, AHeaderAmongTheRowsIsRefused) {
  EXPECT_THAT(reading("d.csv", "cat,chat\ndog,chien\nq,a\nrat,rat"), refused_with("d.csv:3: this is the header"));
  EXPECT_EQ(rows_of("d.csv", "Author,me\nDate,today\n\nq,a\nrat,rat").size(), 1);
}

TEST_F(Misreading, ARowOfTotalsIsABadRow) {
  for (const char* table :
       {"q,a\ntea,3\ncake,4\nTotal,7\n\n,\n",
        "q,a\ntea,\"$1,200.50\"\nback,($0.25)\nfree,none\nGrand total:,\"$1,200.25\"",
        "q;a\nTee;1.200,5 €\nEis;0,75 €\nSumme;1.201,25 €", "q,a\nx,33.3%\ny,33.3%\nz,33.3%\nTOTAL,100.0%",
        "q,a,n\nx,y,2\nx,y,5\nx,y,11\nall of them,,18\r\n,,\r\n", "q,a\ntea,3\ncake,4\nTotal,7\nPrices as of May,x"}) {
    EXPECT_THAT(fault_of(table), ::testing::AllOf(HasSubstr("row of totals"),
                                                  HasSubstr("remove it, or leave the row out with --skip-bad-rows")))
        << table;
  }
  const auto rows = rows_of("d.csv", "q,a\nx,1\ny,2\nSubtotal,3\nz,5\nSubtotal,5\nTotal,8");
  EXPECT_EQ(std::ranges::count_if(rows, [](const Json& row) { return row.is_string(); }), 3);
}

TEST_F(Misreading, ASumByChanceIsNoRowOfTotals) {
  for (const char* table :
       {"id,q,a\n0,w,x\n1,w,x\n2,w,x\n3,w,x", "q,a\none,1\ntwo,2\nSum of 1 and 2,3",
        "q,a\none,1\ntwo,2\nthree,3\nSix?,6", "q,a\none,1\ntwo,2\nthree,3\nsix,6\nten,10",
        "q,a\nCat,Katze\nTotal,Summe", "q,a\nx,3\ny,4\nTotal,8", "q,a\ngood,1\nbad,-1\nfine,1\nnice,1"}) {
    EXPECT_EQ(fault_of(table), "") << table;
  }
}

TEST_F(Misreading, EveryColumnIsGivenUnlessItIsIgnored) {
  const ReadOptions options{.is_ignored = [](std::string_view name) { return name == "id"; }};
  const Json expected{{"id", nullptr}, {"subject", "s"}, {"body", "b"}};
  EXPECT_THAT(rows_of("d.csv", "id,subject,body\n1,s,b", options), ElementsAre(expected));
  EXPECT_THAT(rows_of("d.json", R"({"id": 1, "subject": "s", "body": "b"})", options), ElementsAre(expected));
}

// What LibreOffice Calc 7.4 shows for each, less its padding.
TEST(CellFormat, ANumberIsShownAsASheetShowsIt) {
  const std::vector<std::tuple<std::string, double, std::string>> cases = {
      {"General", 0.1 + 0.2, "0.3"},
      {"General", -1234567890123, "-1234567890123"},
      {"0%", 0.15, "15%"},
      {"0.00%", 0.00125, "0.13%"},
      {"00000", 2134, "02134"},
      {"0.00", 1.005, "1.01"},
      {"0.0", 99.96, "100.0"},
      {"0", -2.5, "-3"},
      {"#.##", 0.5, ".5"},
      {R"("$"#,##0.00)", -1234567.5, "-$1,234,567.50"},
      {"#,##0.00\\ [$€-407]", 1234.5, "1,234.50 €"},
      {"#,##0_);[Red](#,##0)", -1200, "(1,200)"},
      {R"(0;-0;"none")", 0, "none"},
      {R"(0.0,,"M")", 12345678, "12.3M"},
      {"[<=9999999]###-####;(###) ###-####", 2025550123, "(202) 555-0123"},
      {"0.00E+00", 0.000099999, "1.00E-04"},
      {"##0.0E+0", 12345, "12.3E+3"},
      {"# ?/?", 1.75, "1 3/4"},
      {"[h]:mm", 1.5, "36:00"},
      {"[mm]:ss", 0.05, "72:00"},
      {"mm:ss.0", 61.25 / 86400, "01:01.3"},
      {"h:mm AM/PM", 0.5, "12:00 PM"},
      {"mmm yyyy", 45352, "Mar 2024"},
      {"dd/mm/yy hh:mm", 45352.75, "01/03/24 18:00"},
      {"[$-409]dddd, mmmm d;@", 45351, "Thursday, February 29"}};
  for (const auto& [code, value, shown] : cases) EXPECT_EQ(CellFormat(code, false).show_number(value), shown) << code;
  EXPECT_EQ(CellFormat(R"(0;0;0;"No. "@)", false).show_text("7b"), "No. 7b");
  EXPECT_EQ(CellFormat(builtin_format_code(44), false).show_text(" a"), " a");
}

TEST(CellFormat, NothingIsShownWhereItWouldBeAGuess) {
  for (const std::string_view code : {builtin_format_code(14), builtin_format_code(22), builtin_format_code(31),
                                      std::string_view("[$-F800]dddd, mmmm dd, yyyy")}) {
    EXPECT_EQ(CellFormat(code, false).show_number(45352), std::nullopt) << code;
    EXPECT_TRUE(CellFormat(code, false).is_regional());
  }
  for (const char* code : {"[$-407]d. mmmm", "[DBNum1]0", "ggge", ";;;", "# ?/?"}) {
    EXPECT_EQ(CellFormat(code, false).show_number(45352.123), std::nullopt) << code;
  }
  EXPECT_EQ(CellFormat("h:mm", false).show_number(-1), std::nullopt);
}

TEST(CellFormat, AnyCodeGivesValidTextOrNothing) {
  std::mt19937 random(6);
  const std::vector<std::string> pieces = {"0",     "#",  "?", ".", ",", "%", "E+", "/",   "8",     ";",
                                           "\"",    "\\", "_", "*", "[", "]", "@",  "[h]", "[>=5]", "General",
                                           "AM/PM", "y",  "m", "d", "h", "s", "[$", "-",   "€",     " "};
  int shown_count = 0;
  for (int trial = 0; trial < 20000; ++trial) {
    std::string code;
    for (unsigned count = random() % 8; count > 0; --count) code += pieces[random() % pieces.size()];
    const CellFormat format(code, trial % 2 == 0);
    const double value = std::ldexp(static_cast<int>(random() % 2001) - 500, static_cast<int>(random() % 90) - 45);
    const std::optional<std::string> shown = format.show_number(value);
    ASSERT_NO_THROW(Json({shown.value_or(""), format.show_text("é")}).dump()) << code << " " << value;
    shown_count += shown ? 1 : 0;
  }
  EXPECT_GT(shown_count, 5000);
}

}  // namespace
}  // namespace graft::data
