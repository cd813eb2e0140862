#include "export/gguf/vocabulary.h"

#include <algorithm>

#include "base/error.h"
#include "base/spelling.h"
#include "export/gguf/prompts.h"
#include "export/gguf/splitting.h"
#include "text/tokenizer/files/load.h"
#include "text/tokenizer/files/source.h"
#include "text/tokenizer/parts.h"

namespace graft::exporting::gguf {
namespace {

using text::AddedVocabulary;
using text::Node;
using text::Tokenizer;

// Numbered as in the file. Control and user-defined tokens are found in text whole, and only the latter are printed.
enum TokenType : int32_t { kNormal = 1, kUnknown, kControl, kUserDefined, kUnused, kByte };

struct Table {
  std::vector<std::string> tokens;
  std::vector<int32_t> types;
};

Table table_of(const Node& vocab, const AddedVocabulary& added, const Tokenizer& tokenizer, int64_t rows) {
  Table table{std::vector<std::string>(rows), std::vector<int32_t>(rows, kUnused)};
  vocab.for_each_token([&](std::string_view token, int32_t id) {
    if (id >= rows) vocab.fail(fmt::format("'{}' has the id {}, but the model has only {} rows", token, id, rows));
    table.tokens[id] = token;
    table.types[id] = kNormal;
  });
  for (const auto& [id, token] : added.by_id()) {
    if (id >= rows) continue;  // Gemma 3's image token has no row in the text model.
    // Gemma lists its runs of space marks. As user-defined tokens they would be printed as marks.
    if (table.types[id] == kNormal && token.content.starts_with("\u2581")) continue;
    table.tokens[id] = token.content;
    table.types[id] = token.special ? kControl : kUserDefined;
  }
  for (int64_t id = 0; id < rows; ++id) {
    if (table.types[id] != kUnused) continue;
    table.tokens[id] = fmt::format("[PAD{}]", id);
    while (tokenizer.find(table.tokens[id])) table.tokens[id] += '_';  // llama.cpp aborts on a token listed twice.
  }
  return table;
}

std::vector<std::string> merge_lines(const Node& merges) {
  std::vector<std::string> lines;
  merges.for_each_merge(
      [&](std::string_view left, std::string_view right) { lines.push_back(fmt::format("{} {}", left, right)); });
  return lines;
}

// llama.cpp merges the adjacent pair whose token has the highest score. So a token's score is minus the rank of the
// first merge that makes it.
std::vector<float> scores_of(const Node& merges, const Tokenizer& tokenizer, int64_t rows) {
  std::vector<float> scores(rows, -static_cast<float>(merges.size()));
  int64_t rank = 0;
  merges.for_each_merge([&](std::string_view left, std::string_view right) {
    float& score = scores[*tokenizer.find(std::string(left).append(right))];
    score = std::max(score, static_cast<float>(-rank++));
  });
  return scores;
}

void mark_bytes(Table& table, const Node& vocab, const Tokenizer& tokenizer) {
  for (int byte = 0; byte < 256; ++byte) {
    const std::string token = fmt::format("<0x{:02X}>", byte);
    if (const auto id = tokenizer.find(token); id && *id < std::ssize(table.types)) {
      table.types[*id] = kByte;
    } else if (byte >= 0x80 || !tokenizer.find(std::string(1, static_cast<char>(byte)))) {  // Gemma has no <0x09>.
      vocab.fail(fmt::format("has no {}, and llama.cpp aborts on text that needs it; export {}", token,
                             spell("to", "merged")));
    }
  }
}

// The option of an added token that llama.cpp doesn't follow, if any.
std::string_view lost_option(const text::AddedToken& token, const text::Normalizer& normalizer, bool gets_rstrip) {
  if (token.rstrip != gets_rstrip) return "rstrip";
  if (token.lstrip) return "lstrip";
  if (token.single_word) return "single_word";
  text::Rewrites rewrites;
  const bool changes =
      token.normalized && normalizer.apply(text::Piece(token.content), rewrites).text() != token.content;
  return changes ? "normalized" : "";
}

// GGUF can't store the options of added tokens. But if the model is named "phi3", llama.cpp applies rstrip to all but
// three of them.
void match_options(Vocabulary& vocabulary, const text::TokenizerParts& parts, const std::string& chat,
                   const fs::path& folder) {
  constexpr std::array<std::string_view, 3> kPhi3Keeps{"<unk>", "<s>", "<|endoftext|>"};
  const auto has = [&](std::string_view token) { return parts.added.find(token) != nullptr; };
  const bool as_phi3 = std::ranges::all_of(kPhi3Keeps, has) && has("</s>") &&
                       std::ranges::any_of(parts.added.by_id(), [](const auto& entry) { return entry.second.rstrip; });
  if (as_phi3) vocabulary.metadata["general.name"] = "phi3";
  bool warned = false;
  for (const auto& [id, token] : parts.added.by_id()) {
    const std::string& content = token.content;
    const auto option = lost_option(token, parts.normalizer, as_phi3 && std::ranges::count(kPhi3Keeps, content) == 0);
    if (option.empty()) continue;
    const std::string cause = fmt::format("llama.cpp can't express the {} of the token '{}'", option, content);
    const auto strips = [&](char space) {
      return (option == "rstrip" && chat.find(content + space) != std::string::npos) ||
             (token.lstrip && chat.find(space + content) != std::string::npos);
    };
    if (strips(' ') || strips('\n')) {
      throw InputError("{}: {}, so every chat would get other ids; export {}, for another server", folder.string(),
                       cause, spell("to", "merged"));
    }
    if (!std::exchange(warned, true)) vocabulary.warnings.push_back(cause + ", so text around it may get other ids");
  }
}

void add_prompts(Vocabulary& vocabulary, Prompts prompts) {
  formats::GgufMetadata& metadata = vocabulary.metadata;
  metadata.merge(prompts.switches);
  if (prompts.chat_template) metadata["tokenizer.chat_template"] = *prompts.chat_template;
  if (prompts.tool_template) {
    metadata["tokenizer.chat_template.tool_use"] = *prompts.tool_template;
    metadata["tokenizer.chat_templates"] = std::vector<std::string>{"tool_use"};
  }
  std::ranges::move(prompts.warnings, std::back_inserter(vocabulary.warnings));
}

}  // namespace

Vocabulary read_vocabulary(const fs::path& folder, int64_t rows, std::span<const int32_t> stops) {
  if (!text::has_tokenizer(folder)) {
    return {{{"tokenizer.ggml.model", "none"}}, {"the model has no tokenizer, so llama.cpp will take only token ids"}};
  }
  const text::TokenizerSource source = text::read_tokenizer_source(folder);
  const auto parts = std::make_shared<const text::TokenizerParts>(source);
  const Tokenizer tokenizer(parts);
  const Node model = source.root["model"];
  const Splitting splitting = recognise_splitting(source.root);
  Table table = table_of(model["vocab"], parts->added, tokenizer, rows);

  Vocabulary vocabulary;
  formats::GgufMetadata& metadata = vocabulary.metadata;
  metadata["tokenizer.ggml.model"] = splitting.byte_level ? "gpt2" : "llama";
  metadata["tokenizer.ggml.pre"] = splitting.name;
  if (splitting.only_for_ascii) {
    vocabulary.warnings.push_back(fmt::format(
        "llama.cpp's {} pre-tokenizer is exact only for ASCII, so other words may get other ids", splitting.name));
  }
  if (splitting.byte_level) {
    metadata["tokenizer.ggml.merges"] = merge_lines(model["merges"]);
  } else {
    metadata["tokenizer.ggml.scores"] = scores_of(model["merges"], tokenizer, rows);
    mark_bytes(table, model["vocab"], tokenizer);
    if (const auto id = tokenizer.find(model["unk_token"].string("")); id && *id < rows) {
      table.types[*id] = kUnknown;
      metadata["tokenizer.ggml.unknown_token_id"] = static_cast<uint32_t>(*id);
    }
  }
  metadata["tokenizer.ggml.tokens"] = std::move(table.tokens);
  metadata["tokenizer.ggml.token_type"] = std::move(table.types);

  Prompts prompts = read_prompts(folder, tokenizer, stops);
  if (!prompts.switches.contains("tokenizer.ggml.eos_token_id")) {
    throw InputError("{}: names no end token, and llama.cpp would stop at an arbitrary one; set eos_token in {}",
                     folder.string(), "tokenizer_config.json");
  }
  if (prompts.spaces_differ_in_chats) {
    throw InputError(
        "{}: the tokenizer puts a space after only some of a chat's special tokens, and llama.cpp after all or none, "
        "so every chat would get other ids; export {}, for another server",
        folder.string(), spell("to", "merged"));
  }
  match_options(vocabulary, *parts, prompts.sample, folder);
  add_prompts(vocabulary, std::move(prompts));
  return vocabulary;
}

}  // namespace graft::exporting::gguf
