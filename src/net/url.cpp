#include "net/url.h"

#include <curl/curl.h>
#include <fmt/format.h>

#include <memory>
#include <new>

namespace graft::net {
namespace {

using CurlString = std::unique_ptr<char, void (*)(void*)>;

class ParsedUrl {
 public:
  // A second call resolves `text` against the first URL. Returns false if `text` is malformed.
  bool set(const std::string& text) { return curl_url_set(url_.get(), CURLUPART_URL, text.c_str(), 0) == CURLUE_OK; }

  // Returns "" if the URL has no such part.
  std::string part(CURLUPart which, unsigned flags = 0) const {
    char* value = nullptr;
    if (curl_url_get(url_.get(), which, &value, flags) != CURLUE_OK) return {};
    return CurlString(value, curl_free).get();
  }

 private:
  std::unique_ptr<CURLU, void (*)(CURLU*)> url_{curl_url(), curl_url_cleanup};
};

}  // namespace

std::string resolve_link(const std::string& page, const std::string& link) {
  ParsedUrl parsed;
  return parsed.set(page) && parsed.set(link) ? parsed.part(CURLUPART_URL) : "";
}

std::string origin_of(const std::string& url) {
  ParsedUrl parsed;
  if (!parsed.set(url)) return {};
  const std::string port = parsed.part(CURLUPART_PORT, CURLU_NO_DEFAULT_PORT);
  return fmt::format("{}://{}{}{}", parsed.part(CURLUPART_SCHEME), parsed.part(CURLUPART_HOST), port.empty() ? "" : ":",
                     port);
}

std::string percent_encode(std::string_view text) {
  if (text.empty()) return {};  // libcurl takes a length of 0 to mean that the text ends at a NUL.
  const CurlString encoded(curl_easy_escape(nullptr, text.data(), static_cast<int>(text.size())), curl_free);
  if (!encoded) throw std::bad_alloc();
  return encoded.get();
}

std::string percent_encode_path(std::string_view path) {
  std::string encoded;
  for (size_t slash = path.find('/'); slash != std::string_view::npos; slash = path.find('/')) {
    encoded += percent_encode(path.substr(0, slash)) + '/';
    path.remove_prefix(slash + 1);
  }
  return encoded + percent_encode(path);
}

}  // namespace graft::net
