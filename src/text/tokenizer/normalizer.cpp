#include "text/tokenizer/normalizer.h"

#include <algorithm>

#include "text/tokenizer/limits.h"
#include "text/tokenizer/node.h"
#include "text/tokenizer/unicode.h"

namespace graft::text {

void Normalizer::read(const Node& node) {
  if (node.is_null()) return;
  const std::string_view type = node["type"].string();
  if (steps_.size() >= kMaxSteps) node.fail(fmt::format("is past the limit of {} steps", kMaxSteps));
  if (type == "Sequence") {
    for (const Node& step : node["normalizers"].items()) read(step);
  } else if (type == "NFC" || type == "NFD" || type == "NFKC" || type == "NFKD") {
    const NormalForm form{.composed = type.ends_with('C'), .compatibility = type.starts_with("NFK")};
    steps_.emplace_back([form](const Piece& piece, Rewrites& rewrites) { return normalize(piece, form, rewrites); });
  } else if (type == "Lowercase") {
    steps_.emplace_back(lowercase);
  } else if (type == "Prepend") {
    steps_.emplace_back([prefix = std::string(node["prepend"].string())](const Piece& piece, Rewrites& rewrites) {
      return prepend(piece, prefix, rewrites);
    });
  } else if (type == "Replace") {
    steps_.emplace_back(
        [pattern = Pattern::read(node["pattern"]), content = std::string(node["content"].string())](
            const Piece& piece, Rewrites& rewrites) { return replace(piece, pattern, content, rewrites); });
  } else {
    node.refuse_type("NFC, NFD, NFKC, NFKD, Lowercase, Prepend and Replace");
  }
}

Piece Normalizer::apply(Piece piece, Rewrites& rewrites) const {
  const size_t given = piece.size();
  for (const auto& step : steps_) {
    if (piece.size() > 0) piece = step(piece, rewrites);
    check_growth(given, piece.size());
  }
  return piece;
}

Piece prepend(const Piece& piece, std::string_view prefix, Rewrites& rewrites) {
  Rewrite& rewrite = rewrites.emplace_front(piece);
  const std::string_view first = char_at(piece.text(), 0);
  rewrite.put(prefix, 0, first.size());
  // Each byte of the first character gets the whole character's origin, so that no later span ends before the prefix's.
  rewrite.put(first, 0, first.size());
  rewrite.keep(first.size(), piece.size());
  return rewrite.result();
}

Piece replace(const Piece& piece, const Pattern& pattern, std::string_view content, Rewrites& rewrites) {
  std::vector<Span> matches;
  pattern.find_all(piece.text(), matches);
  if (matches.empty()) return piece;
  check_growth(piece.size(), matches.size() * content.size());
  Rewrite& rewrite = rewrites.emplace_front(piece);
  size_t done = 0;
  for (const auto [begin, end] : matches) {
    rewrite.keep(done, begin);
    const size_t last = std::max<size_t>(end, 1);  // An empty match borrows a neighbour's origin.
    rewrite.put(content, std::min(begin, last - 1), last);
    done = end;
  }
  rewrite.keep(done, piece.size());
  return rewrite.result();
}

}  // namespace graft::text
