#include "data/readers/xlsx/zipped_xml.h"

#include <expat.h>
#include <zip.h>

#include <exception>
#include <vector>

#include "base/error.h"

namespace graft::data {
namespace {

std::string_view local_name(std::string_view name) { return name.substr(name.rfind(':') + 1); }

// An exception must not pass through Expat's C frames, so it is stored here and rethrown once Expat has returned.
struct XmlEvents {
  XML_Parser parser;
  const ZippedXml& archive;
  const ZippedXml::OnOpen& on_open;
  const ZippedXml::OnClose& on_close;
  std::string text;
  std::exception_ptr error;

  template <class Step>
  static void handle(void* self, Step step) {
    auto& events = *static_cast<XmlEvents*>(self);
    try {
      if (!events.error) step(events);
    } catch (...) {
      events.error = std::current_exception();
      XML_StopParser(events.parser, /*resumable=*/XML_FALSE);
    }
  }

  void listen() {
    XML_SetUserData(parser, this);
    XML_SetStartElementHandler(parser, [](void* self, const char* name, const char** attributes) {
      handle(self, [&](XmlEvents& events) {
        events.text.clear();
        events.on_open({local_name(name), attributes});
      });
    });
    XML_SetEndElementHandler(parser, [](void* self, const char* name) {
      handle(self, [&](XmlEvents& events) {
        if (events.on_close) events.on_close(local_name(name), events.text);
        events.text.clear();
      });
    });
    XML_SetCharacterDataHandler(parser, [](void* self, const char* bytes, int size) {
      handle(self, [&](XmlEvents& events) { events.text.append(bytes, size); });
    });
    // No workbook has a DOCTYPE, and the entities of one could expand without end.
    XML_SetStartDoctypeDeclHandler(parser, [](void* self, const char*, const char*, const char*, int) {
      handle(self, [](XmlEvents& events) { events.archive.refuse("it has a document type declaration"); });
    });
  }
};

}  // namespace

std::string_view XmlTag::operator[](std::string_view attribute) const {
  for (const char** pair = attributes; *pair != nullptr; pair += 2) {
    if (local_name(pair[0]) == attribute) return pair[1];
  }
  return {};
}

ZippedXml::ZippedXml(const FileBytes& file) : file_(file), archive_(nullptr, zip_discard) {
  zip_source_t* source = zip_source_buffer_create(file.bytes().data(), file.bytes().size(), 0, nullptr);
  archive_.reset(zip_open_from_source(source, ZIP_RDONLY, nullptr));
  if (archive_) return;
  zip_source_free(source);
  refuse("it is not a whole zip archive");
}

bool ZippedXml::has(const std::string& part) const {
  return zip_name_locate(archive_.get(), part.c_str(), ZIP_FL_NOCASE) >= 0;
}

void ZippedXml::parse(const std::string& part, const OnOpen& on_open, const OnClose& on_close) {
  const std::unique_ptr<zip_file_t, int (*)(zip_file_t*)> entry(zip_fopen(archive_.get(), part.c_str(), ZIP_FL_NOCASE),
                                                                zip_fclose);
  zip_stat_t stated{};
  if (!entry || zip_stat(archive_.get(), part.c_str(), ZIP_FL_NOCASE, &stated) != 0) {
    refuse(fmt::format("{:?}: {}", part, zip_strerror(archive_.get())));
  }
  // The stated size makes a refusal quick, but may be false.
  check_unpacked_size(stated.size, file_.bytes().size(), file_.name());

  const std::unique_ptr<XML_ParserStruct, void (*)(XML_Parser)> parser(XML_ParserCreate(nullptr), XML_ParserFree);
  XmlEvents events{parser.get(), *this, on_open, on_close};
  events.listen();
  std::vector<char> buffer(1 << 16);
  for (int64_t size = 1; size > 0;) {
    size = zip_fread(entry.get(), buffer.data(), buffer.size());
    if (size < 0) refuse(fmt::format("{:?}: {}", part, zip_file_strerror(entry.get())));
    check_unpacked_size(unpacked_ += size, file_.bytes().size(), file_.name());
    if (XML_Parse(parser.get(), buffer.data(), static_cast<int>(size), size == 0) == XML_STATUS_OK) continue;
    if (events.error) std::rethrow_exception(events.error);
    refuse(fmt::format("{:?}: {}", part, XML_ErrorString(XML_GetErrorCode(parser.get()))));
  }
}

void ZippedXml::refuse(std::string_view cause) const {
  throw InputError("{}: can't be read as xlsx, so it may be damaged or cut short: {}", file_.name(), cause);
}

}  // namespace graft::data
