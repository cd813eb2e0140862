#include "data/readers/text_file.h"

#include <iconv.h>

#include <algorithm>
#include <cerrno>
#include <vector>

#include "base/error.h"
#include "base/spelling.h"
#include "data/readers/csv.h"
#include "text/tokenizer/unicode.h"

namespace graft::data {
namespace {

using std::string_view_literals::operator""sv;

constexpr size_t kScannedAtOnce = 1 << 20;
constexpr std::string_view kUtf8Mark = "\xEF\xBB\xBF";

class Converter {
 public:
  explicit Converter(std::string encoding) : encoding_(std::move(encoding)) {
    // iconv's suffixes, such as //IGNORE, would drop or change characters silently.
    if (encoding_.find('/') == std::string::npos) handle_ = iconv_open("UTF-8", encoding_.c_str());
    if (handle_ == nullptr || reinterpret_cast<intptr_t>(handle_) == -1) {
      throw InputError("{}: is not the name of an encoding; use one such as windows-1252, cp932 or utf-16le",
                       spell("encoding", encoding_));
    }
  }
  Converter(const Converter&) = delete;
  Converter& operator=(const Converter&) = delete;
  ~Converter() { iconv_close(handle_); }

  // `advice` ends the message for bytes that the encoding doesn't have.
  void convert(FileBytes& file, std::string_view advice) {
    Spool utf8;
    std::vector<char> buffer(kScannedAtOnce);
    int64_t line = 1;
    char* input = const_cast<char*>(file.bytes().data());  // iconv only reads it.
    size_t input_left = file.bytes().size();
    for (bool is_flushed = false; !is_flushed;) {
      char* output = buffer.data();
      size_t output_left = buffer.size();
      // A last call without input flushes any letter that iconv holds back in case an accent follows.
      is_flushed = input_left == 0;
      const size_t result = iconv(handle_, is_flushed ? nullptr : &input, &input_left, &output, &output_left);
      const bool is_invalid = result == static_cast<size_t>(-1) && errno != E2BIG;
      const std::string_view converted(buffer.data(), output);
      line += std::ranges::count(converted, '\n');
      if (is_invalid) throw InputError("{}:{}: not valid {}; {}", file.name(), line, encoding_, advice);
      utf8.write(converted);
      file.reached({input, input_left});
    }
    file.replace(std::move(utf8));
  }

 private:
  std::string encoding_;
  iconv_t handle_ = nullptr;
};

// Returns the encoding that a UTF-16 or UTF-32 byte-order mark announces, or "" if there is no such mark.
std::string marked_encoding(std::string_view bytes) {
  if (bytes.starts_with("\xFF\xFE\0\0"sv)) return "UTF-32LE";
  if (bytes.starts_with("\0\0\xFE\xFF"sv)) return "UTF-32BE";
  if (bytes.starts_with("\xFF\xFE")) return "UTF-16LE";
  return bytes.starts_with("\xFE\xFF") ? "UTF-16BE" : "";
}

size_t utf8_prefix_size(FileBytes& file) {
  size_t size = 0;
  // A character that is split at the end of one piece is validated at the start of the next.
  while (const size_t more = text::valid_utf8_size(file.bytes().substr(size, kScannedAtOnce))) {
    size += more;
    file.reached(file.bytes().substr(size));
  }
  return size;
}

// Counts `byte` in the file's first `size` bytes, a piece at a time so that they don't all stay in memory.
int64_t count_byte(FileBytes& file, char byte, size_t size) {
  int64_t count = 0;
  for (size_t at = 0; at < size; at += kScannedAtOnce) {
    file.reached(file.bytes().substr(at));
    count += std::ranges::count(file.bytes().substr(at, std::min(kScannedAtOnce, size - at)), byte);
  }
  return count;
}

bool has_bytes(FileBytes& file, std::string_view bytes) {
  for (size_t at = 0; at < file.bytes().size(); at += kScannedAtOnce) {
    file.reached(file.bytes().substr(at));
    if (file.bytes().substr(at, kScannedAtOnce + bytes.size()).find(bytes) != std::string_view::npos) return true;
  }
  return false;
}

// UTF-16 and ISO-2022 can be valid UTF-8 too, but they are full of the NUL and ESC bytes that other text lacks.
bool is_utf8_text(FileBytes& file) {
  return utf8_prefix_size(file) == file.bytes().size() && !has_bytes(file, "\0"sv) && !has_bytes(file, "\x1B$");
}

}  // namespace

void convert_to_utf8(FileBytes& file, const ReadOptions& options) {
  std::optional<Converter> named;  // It is made first, so that a misspelt name is an error whatever the file holds.
  if (!options.encoding.empty()) named.emplace(options.encoding);
  if (const std::string marked = marked_encoding(file.bytes()); !marked.empty()) {
    Converter(marked).convert(file, "the file is damaged or cut short");
  } else if (named && !file.bytes().starts_with(kUtf8Mark) && !is_utf8_text(file)) {
    named->convert(file, "give the file's own encoding to " + spell("encoding"));
  }
}

void require_utf8(FileBytes& file, const ReadOptions& options) {
  const size_t valid = utf8_prefix_size(file);
  if (valid == file.bytes().size()) return;
  const bool is_marked = file.bytes().starts_with(kUtf8Mark);
  throw InputError("{}:{}: the text is not UTF-8; {}", file.name(), count_byte(file, '\n', valid) + 1,
                   is_marked ? "its byte-order mark says that it is, so correct this line" : encoding_advice(options));
}

std::string encoding_advice(const ReadOptions& options) {
  if (!options.has_encoding_flag) return "save the file as UTF-8";
  return fmt::format("save the file as UTF-8, or name its encoding with {}, as in {}", spell("encoding"),
                     spell("encoding", "windows-1252"));
}

std::string_view running_text(FileBytes& file) {
  if (has_bytes(file, "\r") || has_bytes(file, "\n\xEF\xBB\xBF")) {
    Spool plain;
    for (std::string_view rest = file.bytes(); !rest.empty(); file.reached(rest)) {
      const size_t size_before = rest.size();
      const std::string_view line = take_line(rest);
      plain.write(without_bom(line));
      if (size_before - rest.size() > line.size()) plain.write("\n");
    }
    file.replace(std::move(plain));
  }
  return without_bom(file.bytes());
}

}  // namespace graft::data
