#include "net/base64.h"

#include <openssl/evp.h>

#include <algorithm>
#include <limits>
#include <utility>

namespace graft::net {

std::string encode_base64(std::string_view bytes) {
  std::string text((bytes.size() + 2) / 3 * 4, '\0');
  EVP_EncodeBlock(reinterpret_cast<unsigned char*>(text.data()), reinterpret_cast<const unsigned char*>(bytes.data()),
                  static_cast<int>(bytes.size()));
  return text;
}

std::optional<std::string> decode_base64(std::string_view text) {
  if (text.size() % 4 != 0 || std::cmp_greater(text.size(), std::numeric_limits<int>::max())) return std::nullopt;

  // OpenSSL decodes a `=` as zero bits wherever it stands, so the padding is checked and removed here.
  const std::string_view padding = text.substr(std::min(text.find('='), text.size()));
  if (!padding.empty() && padding != "=" && padding != "==") return std::nullopt;

  std::string bytes(text.size() / 4 * 3, '\0');
  const int decoded =
      EVP_DecodeBlock(reinterpret_cast<unsigned char*>(bytes.data()),
                      reinterpret_cast<const unsigned char*>(text.data()), static_cast<int>(text.size()));
  if (decoded != std::ssize(bytes)) return std::nullopt;
  bytes.resize(bytes.size() - padding.size());
  return bytes;
}

}  // namespace graft::net
