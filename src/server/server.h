// The HTTP server: OpenAI's API, with vLLM's routes for adapters.
#pragma once

#include <functional>

#include "data/text_format.h"
#include "infer/engine.h"
#include "server/api/sampling_defaults.h"

namespace graft::server {

// How a model, with or without an adapter, reads and writes text.
struct Text {
  std::optional<data::TextFormat> format;  // Empty without a tokenizer: prompts must then be token ids.
  std::vector<int32_t> stops;
  SamplingDefaults defaults;
};

struct Settings {
  std::string host = "127.0.0.1";
  int port = 8000;                       // 0 takes any that is free.
  std::vector<std::string> api_keys;     // With none, anyone may ask.
  std::vector<std::string> model_names;  // The base answers to each, and is listed as the first.
  std::string model_root;
  std::string default_adapter;  // Answers requests that name no model. If it is empty, the base does.
  std::string default_alias;    // One more name for whichever of the two that is, unless another model has it.
  fs::path adapter_dir;         // Adapters inside it may be loaded at run time. Empty turns that off.
  int64_t max_body_bytes = int64_t{4} << 20;
  std::chrono::milliseconds drain{};  // How long `stop` lets open requests go on.

  // For an adapter's folder, or for the base if that is empty. Any thread may call these.
  std::function<Text(const fs::path& adapter)> load_text;
  // Throws an InputError for an adapter that is not for this base.
  std::function<std::optional<std::string>(const fs::path& adapter)> warning_about;
};

class Server {
 public:
  // Takes the port, so that one in use is an InputError before the model loads. Nothing is answered until `start`.
  explicit Server(Settings settings);
  ~Server();

  int port() const;
  // `engine` must outlive the server's threads. `adapters` are names and folders; a bad one is an InputError.
  // Then answers requests on threads of its own.
  void start(infer::Engine& engine, const std::vector<std::pair<std::string, fs::path>>& adapters);
  // Refuses new requests, waits for the open ones for at most `drain`, and ends those threads.
  void stop();

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace graft::server
