#include "text/tokenizer/unicode.h"

#include <utf8proc.h>

#include <algorithm>
#include <array>
#include <optional>
#include <span>
#include <utility>
#include <vector>

namespace graft::text {
namespace {

// `tokenizers` normalises by Unicode 9, so newer characters must be left alone. These ranges hold every mark and every
// decomposable character added since, and none that Unicode 9's normalisation changes. The parity tests check each code
// point.
constexpr auto kAfterUnicode9 = std::to_array<std::pair<int32_t, int32_t>>(
    {{0x07FD, 0x07FD},   {0x0897, 0x08D3},   {0x09FE, 0x09FE},   {0x0C3C, 0x0C3C},   {0x0D3B, 0x0D3C},
     {0x0EBA, 0x0EBA},   {0x1715, 0x1715},   {0x1ABF, 0x1AEB},   {0x1DF6, 0x1DFA},   {0x32FF, 0x32FF},
     {0xA7F1, 0xA7F4},   {0xA82C, 0xA82C},   {0xAB69, 0xAB69},   {0x105C9, 0x107BA}, {0x10D24, 0x10F85},
     {0x11070, 0x11070}, {0x1133B, 0x1133B}, {0x11383, 0x113D0}, {0x1145E, 0x1145E}, {0x11839, 0x11A99},
     {0x11D42, 0x1612F}, {0x16D68, 0x16FF1}, {0x1CCD6, 0x1CCF9}, {0x1E030, 0x1E6F5}, {0x1F16C, 0x1F16C},
     {0x1FBF0, 0x1FBF9}});

bool is_after_unicode_9(int32_t code) {
  const auto* range = std::ranges::lower_bound(kAfterUnicode9, code, {}, &std::pair<int32_t, int32_t>::second);
  return range != kAfterUnicode9.end() && range->first <= code;
}

const utf8proc_uint8_t* unsigned_bytes(std::string_view text) {
  return reinterpret_cast<const utf8proc_uint8_t*>(text.data());
}

utf8proc_option_t as_options(int flags) {
  return static_cast<utf8proc_option_t>(flags);  // NOLINT(clang-analyzer-optin.core.EnumCastOutOfRange): bit flags.
}

struct Character {
  int32_t code;
  int combining_class;  // Zero for a base character.
};

// Characters that are normalised together, and their places in the source. Reordering marks doesn't reorder `places`,
// so offsets never go backwards.
struct Run {
  std::vector<Character> characters;
  std::vector<Span> places;
};

void decompose(std::string_view text, Span place, bool compatibility, Run& run) {
  const int32_t code = code_point(text.substr(place.begin));
  if (is_after_unicode_9(code)) {
    run.characters.push_back({code, 0});
  } else {
    std::array<int32_t, 18> parts{};  // U+FDFA has the longest decomposition.
    const auto options = as_options(UTF8PROC_DECOMPOSE | (compatibility ? UTF8PROC_COMPAT : 0));
    const auto count = utf8proc_decompose_char(code, parts.data(), parts.size(), options, nullptr);
    for (const int32_t part : std::span(parts).first(count)) {
      run.characters.push_back({part, utf8proc_get_property(part)->combining_class});
    }
  }
  run.places.resize(run.characters.size(), place);
}

void order_marks(std::vector<Character>& characters) {
  for (auto begin = characters.begin(); begin != characters.end();) {
    const auto end = std::ranges::find(begin, characters.end(), 0, &Character::combining_class);
    if (end - begin > 1) std::ranges::stable_sort(begin, end, {}, &Character::combining_class);
    begin = end == characters.end() ? end : end + 1;
  }
}

std::optional<int32_t> composite(int32_t base, int32_t next) {
  std::array pair{base, next};
  const auto options = as_options(UTF8PROC_COMPOSE | UTF8PROC_STABLE);
  if (utf8proc_normalize_utf32(pair.data(), 2, options) != 1 || is_after_unicode_9(pair[0])) return std::nullopt;
  return pair[0];
}

void compose(Run& run) {
  auto& [characters, places] = run;
  std::optional<size_t> base;
  size_t kept = 0;
  for (size_t at = 0; at < characters.size(); ++at) {
    const Character next = characters[at];
    if (base && (*base == kept - 1 || characters[kept - 1].combining_class < next.combining_class)) {
      if (const auto code = composite(characters[*base].code, next.code)) {
        characters[*base].code = *code;
        places[kept - 1].end = places[at].end;
        continue;
      }
    }
    if (next.combining_class == 0) base = kept;
    characters[kept] = next;
    places[kept++] = places[at];
  }
  characters.resize(kept);
  places.resize(kept);
}

// Appends a character to `rewrite`. If it is unchanged, each of its bytes keeps its own origin.
void write(std::string_view character, std::string_view text, Span place, Rewrite& rewrite) {
  if (character == text.substr(place.begin, place.end - place.begin)) {
    rewrite.keep(place.begin, place.end);
  } else {
    rewrite.put(character, place.begin, place.end);
  }
}

}  // namespace

std::string_view char_before(std::string_view text, size_t at) {
  size_t begin = at - 1;
  while ((text[begin] & 0xC0) == 0x80) --begin;
  return text.substr(begin, at - begin);
}

int32_t code_point(std::string_view character) {
  if (is_ascii(character[0])) return static_cast<uint8_t>(character[0]);
  int32_t code = 0;
  utf8proc_iterate(unsigned_bytes(character), character.size(), &code);
  return code;
}

std::string to_utf8(int32_t code) {
  std::array<utf8proc_uint8_t, 4> bytes{};
  return {bytes.begin(), bytes.begin() + utf8proc_encode_char(code, bytes.data())};
}

size_t valid_utf8_size(std::string_view bytes) {
  size_t at = 0;
  for (int32_t code = 0; at < bytes.size();) {
    const auto size = is_ascii(bytes[at]) ? 1 : utf8proc_iterate(unsigned_bytes(bytes) + at, bytes.size() - at, &code);
    if (size < 0) break;
    at += size;
  }
  return at;
}

bool is_space(std::string_view character) {
  const int32_t code = code_point(character);
  const auto category = utf8proc_category(code);
  return (code >= '\t' && code <= '\r') || code == 0x85 ||
         (category >= UTF8PROC_CATEGORY_ZS && category <= UTF8PROC_CATEGORY_ZP);
}

bool is_numeric(std::string_view character) {
  const auto category = utf8proc_category(code_point(character));
  return category >= UTF8PROC_CATEGORY_ND && category <= UTF8PROC_CATEGORY_NO;
}

Piece normalize(const Piece& piece, NormalForm form, Rewrites& rewrites) {
  const std::string_view text = piece.text();
  if (std::ranges::all_of(text, is_ascii)) return piece;
  Rewrite& rewrite = rewrites.emplace_front(piece);
  Run run;
  // An ASCII character never composes with the one before it, so a run is one character and the non-ASCII ones after
  // it.
  for (size_t at = 0; at < text.size();) {
    if (is_ascii(text[at]) && (at + 1 == text.size() || is_ascii(text[at + 1]))) {
      rewrite.keep(at, at + 1);
      ++at;
      continue;
    }
    run.characters.clear();
    run.places.clear();
    do {
      const size_t end = at + char_size(text[at]);
      decompose(text, {at, end}, form.compatibility, run);
      at = end;
    } while (at < text.size() && !is_ascii(text[at]));
    order_marks(run.characters);
    if (form.composed) compose(run);
    for (size_t i = 0; i < run.places.size(); ++i) write(to_utf8(run.characters[i].code), text, run.places[i], rewrite);
  }
  return rewrite.result();
}

Piece lowercase(const Piece& piece, Rewrites& rewrites) {
  constexpr int32_t kDottedCapitalI = 0x130;  // The only letter whose lower case is two characters.
  const std::string_view text = piece.text();
  Rewrite& rewrite = rewrites.emplace_front(piece);
  for (size_t at = 0; at < text.size(); at += char_size(text[at])) {
    const int32_t code = code_point(char_at(text, at));
    const std::string lower = code == kDottedCapitalI ? "i\u0307" : to_utf8(utf8proc_tolower(code));
    write(lower, text, {at, at + char_size(text[at])}, rewrite);
  }
  return rewrite.result();
}

}  // namespace graft::text
