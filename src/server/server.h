// The HTTP server: OpenAI's API, with vLLM's routes for adapters.
#pragma once

#include <functional>

#include "infer/engine.h"
#include "server/text.h"

namespace graft::server {

struct Settings {
  std::string host = "127.0.0.1";
  int port = 8000;                       // 0 picks a free port.
  std::vector<std::string> api_keys;     // If empty, no key is needed.
  std::vector<std::string> model_names;  // Names for the base model. The first is the one listed.
  std::string model_root;
  // The adapter that answers requests that name no model. If this is empty, the base model does.
  std::string default_adapter;
  // Another name for that default model, unless some other model has the name.
  std::string default_alias;
  // Clients may load adapters from inside this folder. If it is empty, they can't load any.
  fs::path adapter_dir;
  int64_t max_body_bytes = int64_t{4} << 20;
  std::chrono::milliseconds drain{};  // How long `stop` lets open requests go on.

  // Loads the Text of an adapter's folder, or of the base model if the path is empty. This and `warning_about` may be
  // called from any thread.
  std::function<Text(const fs::path& adapter)> load_text;
  // Returns a warning about an adapter, if there is one. Throws an InputError if it was not trained on this base.
  std::function<std::optional<std::string>(const fs::path& adapter)> warning_about;
};

class Server {
 public:
  // Binds the port, so that one in use is an InputError before the model loads. Nothing is answered until `start`.
  explicit Server(Settings settings);
  ~Server();

  int port() const;
  // Loads `adapters` (names and folders), throwing an InputError for a bad one, and then answers requests on its own
  // threads. `engine` must outlive those threads.
  void start(infer::Engine& engine, const std::vector<std::pair<std::string, fs::path>>& adapters);
  // Refuses new requests, waits for the open ones for at most `drain`, and ends those threads.
  void stop();

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace graft::server
