// Turns the bytes of a text file into UTF-8. An encoding is never guessed: a wrong guess gives valid but wrong text.
#pragma once

#include "data/readers/file_bytes.h"
#include "data/readers/rows.h"

namespace graft::data {

// Converts text that opens with a UTF-16 or UTF-32 byte-order mark, or that isn't UTF-8 and has options.encoding.
// Any other text is left as it is, and may still be invalid.
void convert_to_utf8(FileBytes& file, const ReadOptions& options);

// Throws an InputError with the line of the first byte that isn't UTF-8.
void require_utf8(FileBytes& file, const ReadOptions& options);

// What to do about text that isn't UTF-8, as the end of an error message.
std::string encoding_advice(const ReadOptions& options);

// Returns the text of a UTF-8 file, with LF for CRLF and CR, and without the byte-order marks that concatenating files
// leaves at the start of lines. The view is valid for as long as `file` is.
std::string_view running_text(FileBytes& file);

}  // namespace graft::data
