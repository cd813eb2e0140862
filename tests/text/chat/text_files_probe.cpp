// Copies and converts tokenizer files, for tests/parity/test_text_files.py.
// Usage: text_files_probe FROM TO EDITS copies the files; EDITS is JSON with any of TextEdits' members.
//        text_files_probe FOLDER prints the tokenizer.json that the folder stands for.
#include <iostream>

#include "base/error.h"
#include "base/json.h"
#include "text/text_files.h"
#include "text/tokenizer/files/load.h"

int main(int argc, char** argv) try {
  if (argc == 2) {
    std::cout << graft::text::tokenizer_json(argv[1]);
    return 0;
  }
  if (argc != 4) throw graft::InputError("usage: text_files_probe FROM [TO EDITS]");
  const graft::Json request = graft::parse_json(argv[3], "edits");
  graft::text::TextEdits edits{request.value("added_tokens", std::vector<std::string>()),
                               request.value("pad_token", "")};
  if (request.contains("chat_template")) edits.chat_template = request["chat_template"].get<std::string>();
  graft::text::copy_text_files(argv[1], argv[2], edits);
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 2;
}
