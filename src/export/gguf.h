// Exports adapters and whole models as GGUF files, for llama.cpp.
#pragma once

#include "export/source.h"
#include "formats/gguf.h"
#include "model/adapters/merging.h"

namespace graft::exporting {

using formats::GgufType;

// The checks throw an InputError that says what can't be expressed, and what to do instead.
void check_gguf_adapter(const Source& source);
// If the chat template isn't the base's, it is written beside `file`.
void write_gguf_adapter(const Source& source, GgufType type, const fs::path& file);
// Returns the source's adapter, with its low-rank factors rounded as the GGUF adapter stores them.
model::Adapter gguf_adapter_as_stored(const Source& source, GgufType type);

void check_gguf_model(const Source& source);
void write_gguf_model(const Source& source, GgufType type, const fs::path& file);
// The merged model with the values that the file gives it, under the checkpoint's names and in its layout.
model::MergedModel gguf_model_as_stored(const Source& source, GgufType type);

// Returns a Modelfile for Ollama that names these files, or nothing if Ollama can't give the prompts of the source's
// chat template. `adapter_file` is empty for a whole model.
std::optional<std::string> ollama_modelfile(const Source& source, const std::string& model_file,
                                            const std::string& adapter_file);

}  // namespace graft::exporting
