// The XML files inside a zip archive, which is what an xlsx workbook is.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <string_view>

#include "data/readers/file_bytes.h"

struct zip;

namespace graft::data {

// The names of tags and attributes are given without their namespace prefix.
struct XmlTag {
  std::string_view name;
  const char** attributes;

  std::string_view operator[](std::string_view attribute) const;  // Returns "" if the attribute is absent.
};

class ZippedXml {
 public:
  using OnOpen = std::function<void(const XmlTag& tag)>;
  // `text` is the character data between the previous tag and this closing tag.
  using OnClose = std::function<void(std::string_view name, const std::string& text)>;

  explicit ZippedXml(const FileBytes& file);

  bool has(const std::string& part) const;
  void parse(const std::string& part, const OnOpen& on_open, const OnClose& on_close = {});
  [[noreturn]] void refuse(std::string_view cause) const;

 private:
  const FileBytes& file_;
  std::unique_ptr<zip, void (*)(zip*)> archive_;
  uint64_t unpacked_ = 0;
};

}  // namespace graft::data
