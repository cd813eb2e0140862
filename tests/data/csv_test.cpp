#include <random>

#include "data/fixture.h"

namespace graft::data {
namespace {

class Csv : public DataTest {
 protected:
  // Pairs as "prompt«answer»".
  std::vector<std::string> pairs(const std::string& text) const {
    std::vector<std::string> rows = shown(load(text, "d.csv"));
    for (std::string& row : rows) row = row.substr(3, row.size() - std::string("<s></s>»").size()) + "»";
    return rows;
  }
  auto refusal(const std::string& text) const { return loading(text, "d.csv"); }

  void SetUp() override { format = make_format(nullptr); }
};

std::string random_cell(std::mt19937& random) {
  const std::vector<std::string> pieces = {"\"", ",", ";", "\t", "|", "\n", " ", "#", "\\", "é", "😀", "NA", "007"};
  std::string cell;
  for (unsigned count = random() % 5; count > 0; --count) cell += pieces[random() % pieces.size()];
  return cell;
}

// A table, and its text in one of the ways that programs write it.
struct RandomCsv {
  std::vector<Json> rows;
  std::string text;

  explicit RandomCsv(std::mt19937& random) {
    const char separator = ",;\t|"[random() % 4];
    const std::string line_end = std::vector<std::string>{"\n", "\r\n", "\r"}[random() % 3];
    const bool quote_all = random() % 2 == 0;
    const auto add_line = [&](const std::vector<std::string>& cells) {
      for (const std::string& cell : cells) {
        std::string written;
        for (const char letter : cell)
          written += letter == '\n' ? line_end : std::string(letter == '"' ? 2 : 1, letter);
        const bool quoted = quote_all || cell.find_first_of({separator, '"', '\n'}) != std::string::npos;
        text += (quoted ? '"' + written + '"' : written) + (&cell == &cells.back() ? line_end : std::string{separator});
      }
      if (random() % 4 == 0) text += std::string(random() % 2 * (cells.size() - 1), separator) + line_end;
    };
    if (random() % 2 == 0) text = "\xEF\xBB\xBF";
    if (random() % 2 == 0) text += "A title" + line_end;
    std::vector<std::string> names = {"a", "b", "c", "d"};
    names.resize(2 + random() % 3);
    add_line(names);
    rows.resize(random() % 5);
    for (Json& row : rows) {
      std::vector<std::string> cells;
      for (const std::string& name : names) {
        const std::string& cell = cells.emplace_back(random_cell(random) + (name == "b" ? "x" : ""));
        row[name] = cell.empty() ? Json() : Json(cell);
      }
      add_line(cells);
    }
    if (random() % 2 == 0) text.resize(text.size() - line_end.size());
  }
};

// Goes on after bad rows, which it counts.
std::vector<Json> read_letter_columns(const fs::path& path, const std::string& text, size_t& bad) {
  std::ofstream(path) << text;
  const auto reader = open_rows(path, {.is_known = [](std::string_view name) { return name >= "a" && name <= "d"; }});
  std::vector<Json> rows;
  while (bad <= text.size()) {
    try {
      std::optional<Row> row = reader->next();
      if (!row) break;
      rows.push_back(std::move(row->columns));
    } catch (const BadRow& error) {
      EXPECT_THAT(error.what(), ::testing::ContainsRegex("d.csv:[0-9]+: "));
      ++bad;
    }
  }
  return rows;
}

TEST_F(Csv, AnyTableComesBackFromEveryDialect) {
  std::mt19937 random(3);
  log_of([&] {
    for (int trial = 0; trial < 1000; ++trial) {
      const RandomCsv table(random);
      size_t bad = 0;
      ASSERT_EQ(read_letter_columns(folder.path() / "d.csv", table.text, bad), table.rows) << table.text;
      ASSERT_EQ(bad, 0) << table.text;
    }
  });
}

TEST_F(Csv, DamagedTextEndsInValidRowsOrLocatedErrors) {
  std::mt19937 random(4);
  int with_bad_rows = 0;
  log_of([&] {
    for (int trial = 0; trial < 1000; ++trial) {
      std::string text = RandomCsv(random).text;
      text[random() % text.size()] = std::string_view("\"\",;\n\r\xFF\0", 8)[random() % 8];
      size_t bad = 0;
      try {
        Json(read_letter_columns(folder.path() / "d.csv", text, bad)).dump();  // Throws unless it is UTF-8.
      } catch (const InputError& error) {
        ASSERT_THAT(error.what(), HasSubstr("d.csv"));
      }
      ASSERT_LT(bad, text.size()) << text;
      with_bad_rows += bad > 0 ? 1 : 0;
    }
  });
  EXPECT_GT(with_bad_rows, 200);
}

TEST_F(Csv, CellsStayText) {
  EXPECT_THAT(pairs("id,prompt,completion\n1,null,NA\na,007, 1.50\n,\"one\ntwo\",\"say \"\"so\"\"\"\n"),
              ElementsAre("null«NA»", "007« 1.50»", "one\ntwo«say \"so\"»"));
}

TEST_F(Csv, HowItWasSavedChangesNothing) {
  for (const char* text : {
           " Prompt ;COMPLETION \r\nQ, é;A\r\n",
           "sep=:\nprompt:completion\nQ, é:A\n",
           "prompt, completion\n\"Q, é\", \"A\"\n",
           "id, note, prompt, completion\n1,,\"Q, é\", A\n",
           "prompt,completion,\n\"Q, é\",A,\n,,\n",
           "prompt,completion\n\"Q, é\",A,\n",
           ",prompt,completion\n0,\"Q, é\",A",
           "Question\n\n# From: a, b, c\nExported:;today\n\"Odd\" title\nprompt;completion\nQ, é;A",
           "prompt|completion\n \n\xEF\xBB\xBFprompt|completion\nQ, é|A",
       }) {
    log_of([&] { EXPECT_THAT(pairs(text), ElementsAre("Q, é«A»")) << text; });
  }
}

TEST_F(Csv, AStraySpaceInTheHeaderTakesNoneFromTheCells) {
  EXPECT_THAT(pairs("prompt, completion\nQ, A\nR,B\n"), ElementsAre("Q« A»", "R«B»"));
  EXPECT_THAT(pairs("\"prompt\",\"completion\"\nQ, A\n"), ElementsAre("Q« A»"));
}

TEST_F(Csv, OneColumnNeedsNoSeparator) {
  EXPECT_THAT(pairs("text\none, two; three\n\"a\nb\"\ntext"), ElementsAre("«one, two; three»", "«a\nb»", "«text»"));
  EXPECT_THAT(pairs("Text\nid,text\n1,a"), ElementsAre("«a»"));
}

TEST_F(Csv, ListsAreWrittenAsJson) {
  EXPECT_THAT(load("input_ids\n\"[4, 5]\"", "d.csv").examples[0].ids, ElementsAre(4, 5));
  EXPECT_THAT(refusal("messages\n[{'role': 'user'}]"), refused_with("d.csv:2: \"messages\": is written as Python"));
}

TEST_F(Csv, TsvMayLeaveItsQuotesBare) {
  const std::string log = log_of([&] {
    EXPECT_THAT(pairs("prompt\tcompletion\n\"Q\"\tA\n\"No\" it is\tB"), ElementsAre("\"Q\"«A»", "\"No\" it is«B»"));
  });
  EXPECT_THAT(log, HasSubstr("d.csv:3: a quote here"));
  EXPECT_THAT(refusal("\"prompt\"\t\"completion\"\n\"Q\"\t\"Cut sh"), refused_with("d.csv:2: \"completion\" opens"));
}

TEST_F(Csv, AnAmbiguousRowIsLocatedWithItsCause) {
  const std::string good = "prompt,completion,note\r\n\"Q\r\nR\",A,\r\n";
  EXPECT_THAT(refusal(good + "Q, R,A,"), refused_with("d.csv:4: has 4 cells, but the header has 3"));
  EXPECT_THAT(refusal(good + "Q,A\nB,"), refused_with("d.csv:4: ends before \"note\""));
  EXPECT_THAT(refusal(good + "Q,\"A,"), refused_with("d.csv:4: \"completion\" opens a quote"));
  EXPECT_THAT(refusal(good + "\"Q\" R,A,"), refused_with("d.csv:4: \"prompt\" goes on after its closing quote"));
  EXPECT_THAT(refusal(good + "Q,,"), refused_with("d.csv:4: \"completion\" is null or empty"));
  EXPECT_THAT(refusal("text,Text ,text\na,a,b"), refused_with("has both"));
  EXPECT_THAT(refusal("q;a\nx;y\ntext;z\n1;2;3"), refused_with("no known shape in a row with \"q\", \"a\""));
}

}  // namespace
}  // namespace graft::data
