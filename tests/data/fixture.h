#pragma once

#include <fstream>
#include <string>

#include "data/load.h"
#include "data/readers/rows.h"
#include "data/report.h"
#include "support/files.h"

namespace graft::data {

using graft::testing::refused_with;
using ::testing::ElementsAre;
using ::testing::HasSubstr;

inline std::vector<std::string> listed(const Stored<std::string>& texts) {
  std::vector<std::string> all;
  for (std::string text : texts) all.push_back(std::move(text));
  return all;
}

// With every column.
inline std::vector<Json> read_rows(const fs::path& path, const std::string& text) {
  std::ofstream(path) << text;  // write_file would wait for the disk, hundreds of times.
  std::vector<Json> rows;
  const auto reader = open_rows(path, {.is_known = [](std::string_view) { return true; }});
  while (auto row = reader->next()) rows.push_back(std::move(row->columns));
  return rows;
}

// Supplies BOS, as the tokenizer also does.
inline constexpr const char* kTemplate =
    "{{ bos_token }}{% if tools %}tools:{{ tools | tojson }}{% endif %}"
    "{% for m in messages %}<turn>{{ m.role }}: {{ m.content }}"
    "{% for c in m.tool_calls or [] %}{{ c.function.name }}{{ c.function.arguments | tojson }}{% endfor %}"
    "<end>\n{% endfor %}{% if add_generation_prompt %}<turn>assistant: {% endif %}";

// A model whose tokens are single letters, and " h". Its padding is its EOS.
class DataTest : public ::testing::Test {
 protected:
  TextFormat make_format(const char* chat_template, bool adds_eos = false) const {
    Json json = parse_json(R"({"added_tokens": [], "decoder": {"type": "Fuse"},
      "model": {"type": "BPE", "vocab": {}, "merges": [[" ", "h"]]},
      "post_processor": {"type": "TemplateProcessing", "pair": [],
        "single": [{"SpecialToken": {"id": "<s>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}],
        "special_tokens": {"<s>": {"id": "<s>", "ids": [0], "tokens": ["<s>"]},
                           "</s>": {"id": "</s>", "ids": [1], "tokens": ["</s>"]}}}})",
                           "tokenizer");
    if (adds_eos) json["post_processor"]["single"].push_back({{"SpecialToken", {{"id", "</s>"}, {"type_id", 0}}}});
    int id = 0;
    for (const char* token : {"<s>", "</s>", "<turn>", "<end>"}) {
      json["added_tokens"].push_back({{"id", id},
                                      {"content", token},
                                      {"special", true},
                                      {"normalized", false},
                                      {"lstrip", false},
                                      {"rstrip", false},
                                      {"single_word", false}});
      json["model"]["vocab"][token] = id++;
    }
    for (const char* token : {" h", "\n", "é", "😀"}) json["model"]["vocab"][token] = id++;
    for (char letter = ' '; letter <= '~'; ++letter) json["model"]["vocab"][std::string(1, letter)] = id++;
    model.write("tokenizer.json", json.dump());
    model.write("tokenizer_config.json", R"({"bos_token": "<s>", "eos_token": "</s>", "pad_token": "</s>"})");
    text::TemplateFiles templates;
    if (chat_template != nullptr) templates.standard = {chat_template, "template"};
    return {text::Tokenizer::load(model.path()), templates};
  }

  Dataset load_sources(const std::vector<std::string>& sources) const {
    return load_dataset(sources, &format, options);
  }
  Dataset load(std::string_view rows, const std::string& name = "d.jsonl") const {
    return load_sources({folder.write(name, rows)});
  }
  auto loading(const std::string& rows, const std::string& name = "d.jsonl") const {
    return [=, this] { load(rows, name); };
  }

  // Each sequence as text, with its trained tokens in «».
  std::vector<std::string> shown(const Dataset& dataset) const {
    std::vector<std::string> texts;
    std::vector<Example> sequences;
    for (const Example& example : dataset.examples)
      std::ranges::copy(example.sequences(), std::back_inserter(sequences));
    for (const Example& example : sequences) {
      std::string& text = texts.emplace_back();
      bool open = false;
      for (int64_t at = 0; at < example.size(); ++at) {
        if (open != (example.labels[at] == example.ids[at])) text += std::exchange(open, !open) ? "»" : "«";
        text += format.tokenizer.decode({example.ids[at]});
      }
      if (open) text += "»";
    }
    return texts;
  }
  std::string show(std::string_view row) const { return shown(load(row)).at(0); }

  template <class Action>
  static std::string log_of(const Action& action) {
    ::testing::internal::CaptureStderr();
    EXPECT_NO_THROW(action());
    return ::testing::internal::GetCapturedStderr();
  }

  graft::testing::TemporaryFolder model;
  graft::testing::TemporaryFolder folder;
  TextFormat format = make_format(kTemplate);
  DatasetOptions options;
};

}  // namespace graft::data
