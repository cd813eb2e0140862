// A parser as libFuzzer (fuzzer.cpp) and the replay test (replay_test.cpp) both drive it.
#pragma once

#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "base/files.h"

namespace graft::fuzz {

struct Target {
  // Parses the bytes and uses the result. An InputError is a refusal; any other exception is a fault.
  std::function<void(std::string_view)> run;
  std::vector<std::string> seeds;  // None is refused.
  std::vector<std::string> words;  // For mutations to insert.
};

// Each keeps the files that it needs in `scratch`.
Target corpus(const fs::path& scratch);
Target csv(const fs::path& scratch);
Target gguf(const fs::path& scratch);
Target jinja(const fs::path& scratch);
Target overrides(const fs::path& scratch);
Target pickle(const fs::path& scratch);
Target requests(const fs::path& scratch);
Target safetensors(const fs::path& scratch);
Target schema(const fs::path& scratch);
Target tokenizer(const fs::path& scratch);

// What must be true of any result that was not refused. Throws std::logic_error.
void require(bool holds, const char* what);

// Runs one use of a result, so that its refusal does not keep the input from the others.
void may_refuse(const std::function<void()>& use);

// Between the parts of an input that stands for several files or arguments.
constexpr std::string_view kNextPart = "\n@@\n";
std::vector<std::string> split(std::string_view text, std::string_view separator = kNextPart);

// Unlike write_file, it does not wait for the disk.
fs::path put(const fs::path& path, std::string_view bytes);

// Each part of `input` is a line with a file's name, and then the file. Makes those that `names` has, removes the rest
// of `names`, and gives the paths made. `complete` may change a file before it is written.
std::vector<fs::path> put_files(const fs::path& folder, std::string_view input,
                                std::initializer_list<std::string_view> names,
                                const std::function<void(std::string_view name, std::string& bytes)>& complete = {});
// Such an input.
std::string with_files(std::initializer_list<std::pair<std::string_view, std::string_view>> files);

// A tokenizer of bytes with <go>, <end> and </s>, and a template of such turns.
void put_chat_files(const fs::path& folder);

}  // namespace graft::fuzz
