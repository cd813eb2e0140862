// For llama.cpp.
#pragma once

#include "export/source.h"
#include "formats/gguf.h"

namespace graft::exporting {

using formats::GgufType;

// The checks throw an InputError that says what can't be expressed, and what to do instead.
void check_gguf_adapter(const Source& source);
// A chat template that isn't the base's goes beside `file`.
void write_gguf_adapter(const Source& source, GgufType type, const fs::path& file);

void check_gguf_model(const Source& source);
void write_gguf_model(const Source& source, GgufType type, const fs::path& file);

}  // namespace graft::exporting
