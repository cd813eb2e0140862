#include "text/regex.h"

#include <pcre2.h>

#include <array>

#include "base/error.h"

namespace graft::text {
namespace {

std::string message_of(int error) {
  std::array<PCRE2_UCHAR, 256> message{};
  pcre2_get_error_message(error, message.data(), message.size());
  return reinterpret_cast<const char*>(message.data());
}

}  // namespace

Regex::Regex(std::string_view pattern) {
  int error = 0;
  size_t offset = 0;
  pcre2_code* code = pcre2_compile(reinterpret_cast<PCRE2_SPTR>(pattern.data()), pattern.size(),
                                   PCRE2_UTF | PCRE2_UCP | PCRE2_MATCH_INVALID_UTF, &error, &offset, nullptr);
  if (code == nullptr) throw InputError("is not a valid regular expression: {}, at byte {}", message_of(error), offset);
  code_.reset(code, pcre2_code_free);
}

std::vector<std::string_view> Regex::find_all(std::string_view text) const {
  const std::unique_ptr<pcre2_match_data, void (*)(pcre2_match_data*)> data(pcre2_match_data_create(1, nullptr),
                                                                            pcre2_match_data_free);
  if (!data) throw std::bad_alloc();
  const size_t* found = pcre2_get_ovector_pointer(data.get());
  std::vector<std::string_view> matches;
  for (size_t at = 0; at <= text.size(); at = std::max(found[1], found[0] + 1)) {
    const int result = pcre2_match(static_cast<const pcre2_code*>(code_.get()),
                                   reinterpret_cast<PCRE2_SPTR>(text.empty() ? "" : text.data()), text.size(), at, 0,
                                   data.get(), nullptr);
    if (result == PCRE2_ERROR_NOMATCH) break;
    if (result < 0) throw Error("the regular expression failed: {}; simplify it", message_of(result));
    matches.push_back(text.substr(found[0], found[1] - found[0]));
  }
  return matches;
}

}  // namespace graft::text
