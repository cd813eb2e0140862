#include "text/tokenizer/pattern.h"

#include <pcre2.h>

#include <algorithm>
#include <array>
#include <new>

#include "base/error.h"
#include "text/tokenizer/limits.h"
#include "text/tokenizer/node.h"
#include "text/tokenizer/regex_dialect.h"
#include "text/tokenizer/unicode.h"

namespace graft::text {
namespace {

template <class T>
using Owned = std::unique_ptr<T, void (*)(T*)>;

Owned<pcre2_code> compile(const std::string& pattern, int& error) {
  size_t offset = 0;
  return {pcre2_compile(reinterpret_cast<PCRE2_SPTR>(pattern.data()), pattern.size(),
                        PCRE2_UTF | PCRE2_UCP | PCRE2_MULTILINE | PCRE2_NO_AUTO_CAPTURE, &error, &offset, nullptr),
          pcre2_code_free};
}

bool compiles(const std::string& pattern) {
  int error = 0;
  return compile(pattern, error) != nullptr;
}

std::string pcre_message(int error) {
  std::array<PCRE2_UCHAR, 256> message{};
  pcre2_get_error_message(error, message.data(), message.size());
  return reinterpret_cast<const char*>(message.data());
}

Owned<pcre2_match_context> context_for(size_t bytes) {
  Owned<pcre2_match_context> context(pcre2_match_context_create(nullptr), pcre2_match_context_free);
  if (!context) throw std::bad_alloc();
  pcre2_set_match_limit(context.get(), std::min<uint64_t>(kMatchSteps + kMatchStepsPerByte * bytes, UINT32_MAX));
  pcre2_set_heap_limit(context.get(), kMatchHeapKiB);
  return context;
}

}  // namespace

class Pattern::Regex {
 public:
  explicit Regex(std::string_view pattern) {
    int error = 0;
    code_ = compile(to_pcre2(pattern, compiles), error);
    if (!code_) throw InputError("'{}' is not a valid regular expression: {}", pattern, pcre_message(error));
    has_jit_ = pcre2_jit_compile(code_.get(), PCRE2_JIT_COMPLETE) == 0;
  }

  void find_all(std::string_view text, std::vector<Span>& matches) const {
    const Owned<pcre2_match_data> data(pcre2_match_data_create(1, nullptr), pcre2_match_data_free);
    if (!data) throw std::bad_alloc();
    const size_t* found = pcre2_get_ovector_pointer(data.get());
    for (size_t at = 0; search(text, at, data.get());) {
      // An empty match right after another match doesn't count.
      const bool counts = matches.empty() || found[1] != matches.back().end;
      if (counts) matches.push_back({found[0], found[1]});
      if (found[1] == text.size()) break;
      at = counts ? found[1] : at + char_size(text[at]);
    }
  }

 private:
  bool search(std::string_view text, size_t from, pcre2_match_data* data) const {
    int result = match(text, from, data, context_.get());
    if (result == PCRE2_ERROR_MATCHLIMIT) result = match(text, from, data, context_for(text.size() - from).get());
    if (result < 0 && result != PCRE2_ERROR_NOMATCH) {
      throw InputError("the tokenizer's regular expression backtracks too much on this text ({}); simplify it",
                       pcre_message(result));
    }
    return result >= 0;
  }

  int match(std::string_view text, size_t from, pcre2_match_data* data, pcre2_match_context* context) const {
    const auto* subject = reinterpret_cast<PCRE2_SPTR>(text.data());
    const int result = has_jit_ ? pcre2_jit_match(code_.get(), subject, text.size(), from, 0, data, context) : 0;
    if (has_jit_ && result != PCRE2_ERROR_JIT_STACKLIMIT) return result;
    // If the JIT's stack overflows, PCRE2's interpreter takes over, which backtracks on the heap.
    return pcre2_match(code_.get(), subject, text.size(), from, PCRE2_NO_JIT | PCRE2_NO_UTF_CHECK, data, context);
  }

  Owned<pcre2_code> code_{nullptr, pcre2_code_free};
  Owned<pcre2_match_context> context_ = context_for(0);
  bool has_jit_ = false;
};

Pattern Pattern::literal(std::string_view text) {
  Pattern pattern;
  pattern.literal_ = text;
  return pattern;
}

Pattern Pattern::regex(std::string_view oniguruma_pattern) {
  Pattern pattern;
  pattern.regex_ = std::make_shared<const Regex>(oniguruma_pattern);
  return pattern;
}

Pattern Pattern::read(const Node& node) {
  if (node["Regex"].is_null()) {
    const std::string_view text = node["String"].string();
    return text.empty() ? regex("") : literal(text);
  }
  const std::string_view source = node["Regex"].string();
  try {
    return regex(source);
  } catch (const InputError& error) {
    node.fail(error.what());
  }
}

void Pattern::find_all(std::string_view text, std::vector<Span>& matches) const {
  matches.clear();
  if (text.empty()) return;
  if (regex_) return regex_->find_all(text, matches);
  for (size_t at = text.find(literal_); at != std::string_view::npos; at = text.find(literal_, at + literal_.size())) {
    matches.push_back({at, at + literal_.size()});
  }
}

}  // namespace graft::text
