#include "server/server.h"

#include "base/log.h"
#include "base/spelling.h"
#include "server/access.h"
#include "server/adapter_paths.h"
#include "server/api/body.h"
#include "server/api/reply_format.h"
#include "server/api/tokenizer_routes.h"
#include "server/open_requests.h"
#include "server/workers.h"

namespace graft::server {
namespace {

using Clock = Generation::Clock;

// How often a request checks whether its client has left or the server is stopping.
constexpr std::chrono::milliseconds kPollInterval{50};
constexpr size_t kLargeBodyBytes = 64 << 10;

constexpr std::string_view kPage =
#include "page.inc"
    ;
constexpr std::string_view kPagePolicy =
    "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; img-src data:; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'";

HttpResponse plain_text(std::string text) { return {.type = "text/plain; charset=utf-8", .body = std::move(text)}; }

HttpResponse client_has_left() {
  return error_response(ApiError({.status = 499}, "the client closed its side of the connection"));
}

Settings checked(Settings settings) {
  if (std::ranges::count(settings.api_keys, "") > 0)
    throw InputError("{} is empty; give a key, or leave it out", spell("api-key"));
  if (settings.adapter_dir.empty()) return settings;
  if (!fs::is_directory(settings.adapter_dir)) {
    throw InputError("{}: {} is not a folder", spell("adapter-dir"), settings.adapter_dir.string());
  }
  settings.adapter_dir = fs::canonical(settings.adapter_dir);
  return settings;
}

}  // namespace

struct Server::State {
  struct Endpoint {
    std::string method;
    std::function<HttpResponse(HttpRequest&)> answer;
    bool is_public = false;
  };

  explicit State(Settings given)
      : settings(checked(std::move(given))), http(settings.host, settings.port, settings.max_body_bytes) {}

  void listen() {
    using Request = const HttpRequest&;
    endpoints = {
        {"/", {"GET", [](Request) { return page(); }, true}},
        {"/health", {"GET", [this](Request) { return health(); }, true}},
        {"/metrics", {"GET", [this](Request) { return report_metrics(); }}},
        {"/v1/models", {"GET", [this](Request) { return HttpResponse{.body = to_text(models->list())}; }}},
        {"/v1/completions", {"POST", [this](HttpRequest& request) { return complete(Route::kCompletions, request); }}},
        {"/v1/chat/completions", {"POST", [this](HttpRequest& request) { return complete(Route::kChat, request); }}},
        {"/tokenize",
         {"POST",
          [this](Request request) {
            return answer_on_reader(request, [&] { return tokenize(*request.body, find_model, engine->limits()); });
          }}},
        {"/detokenize",
         {"POST",
          [this](Request request) {
            return answer_on_reader(request, [&] { return detokenize(*request.body, find_model); });
          }}},
        {"/tokenizer_info",
         {"GET",
          [this](Request request) {
            return answer_on_reader(request, [&] { return tokenizer_info(find_model(""), engine->limits()); });
          }}},
        {"/v1/load_lora_adapter",
         {"POST", [this](Request request) { return loader.run([&] { return load_adapter(request); }); }}},
        {"/v1/unload_lora_adapter",
         {"POST", [this](Request request) { return loader.run([&] { return unload_adapter(request); }); }}}};
    HttpHandlers handlers{.on_headers = [this](Request request) { return on_headers(request); },
                          .on_body = [this](HttpRequest& request) { return answer(request); },
                          .on_unreadable = [this](int status) { return on_unreadable(status); }};
    for (const auto& [path, endpoint] : endpoints) {
      if (endpoint.method == "POST") handlers.post_paths.push_back(path);
    }
    http.start(std::move(handlers), engine->limits().running + engine->limits().waiting);
  }

  HttpResponse refusal(const std::exception& error) {
    HttpResponse response = error_response(error);
    metrics.count_refusal(response.status);
    return response;
  }

  std::optional<HttpResponse> on_headers(HttpRequest request) try {
    const auto found = endpoints.find(request.path);
    if (found == endpoints.end() || !found->second.is_public) check_access(request, settings.api_keys, settings.host);
    if (found == endpoints.end()) throw ApiError({.status = 404}, "there is no route {:?}", request.path);
    const std::string& method = found->second.method;
    if (method != (request.method == "HEAD" ? "GET" : request.method)) {
      HttpResponse response = refusal(ApiError({.status = 405}, "{} takes {}", request.path, method));
      response.headers["Allow"] = method;
      return response;
    }
    return method == "POST" ? std::nullopt : std::optional(answer(request));
  } catch (const std::exception& error) {
    return refusal(error);
  }

  HttpResponse answer(HttpRequest& request) try {
    return endpoints.at(request.path).answer(request);
  } catch (const std::exception& error) {
    return refusal(error);
  }

  HttpResponse on_unreadable(int status) try {
    open.check_admitting();
    if (status == 408) {
      return refusal(ApiError({.status = status, .code = "request_timeout"}, "the body came too slowly; try again"));
    }
    if (status == 429) {
      return refusal(ApiError({.status = status, .code = "queue_full"},
                              "the server is reading too many large requests; try again"));
    }
    if (status == 413) {
      return refusal(ApiError({.status = status, .code = "request_too_large"},
                              "the body is larger than the server's {}, {} bytes", spell("max-body-size"),
                              settings.max_body_bytes));
    }
    return refusal(ApiError({.status = status}, "the request can't be read; send HTTP/1.1 with uncompressed JSON"));
  } catch (const ApiError& error) {
    return refusal(error);
  }

  static HttpResponse page() {
    return {.type = "text/html; charset=utf-8",
            .body = std::string(kPage),
            .headers = {{"Content-Security-Policy", std::string(kPagePolicy)}}};
  }

  HttpResponse health() const {
    open.check_admitting();
    return plain_text("");
  }

  HttpResponse report_metrics() const {
    return {.type = "text/plain; version=0.0.4; charset=utf-8",
            .body = metrics.report(models->base().name, engine->statistics(), engine->limits())};
  }

  Workers& readers_for(const HttpRequest& request) {
    return request.body && request.body->size() > kLargeBodyBytes ? large_readers : readers;
  }

  HttpResponse answer_on_reader(const HttpRequest& request, const std::function<Json()>& make_body) {
    const OpenRequests::Ticket ticket = open.admit();
    return {.body = readers_for(request).run([&] { return to_text(make_body()); })};
  }

  HttpResponse complete(Route route, HttpRequest& request) {
    const auto arrived = Clock::now();
    const OpenRequests::Ticket ticket = open.admit();
    Query query = readers_for(request).run([&] {
      open.check_in_time();
      return read_query(route, *request.body, find_model, engine->limits());
    });
    if (query.constraints.needs_grammar()) {
      compilers.run([&] {
        open.check_in_time();
        if (!request.client_left()) compile_constraints(query);
      });
      if (!query.requests[0].constraint) return client_has_left();
    }
    request.body.reset();
    const auto generation = std::make_shared<Generation>(std::move(query), *engine, metrics, arrived);
    if (generation->query().stream) {
      return {.type = "text/event-stream",
              .stream = [this, ticket, generation, client_left = request.client_left](
                            const HttpResponse::Send& send) { stream(*generation, client_left, send); },
              .headers = {{"X-Accel-Buffering", "no"}}};  // Without this, nginx would buffer the events.
    }
    if (!follow(*generation, request.client_left, [] { return true; })) return client_has_left();
    return whole_reply(generation, ticket);
  }

  // The reply is written twice, first only to count its bytes for Content-Length. That takes far less time than
  // generating it did, and needs neither the whole text in memory nor chunked encoding, which HTTP/1.0 lacks.
  static HttpResponse whole_reply(const std::shared_ptr<Generation>& generation, const OpenRequests::Ticket& ticket) {
    const auto write = [ticket, generation, format = ReplyFormat(generation->query()),
                        choices = std::make_shared<const std::vector<ChoiceDelta>>(generation->take_deltas())](
                           const HttpResponse::Send& send) { format.write_whole(*choices, generation->usage(), send); };
    size_t size = 0;
    write([&](std::string_view bytes) {
      size += bytes.size();
      return true;
    });
    return {.stream = write, .stream_size = size};
  }

  // Calls `on_progress` until the generation is done. Returns false if `on_progress` does, or if the client leaves.
  bool follow(Generation& generation, const std::function<bool()>& client_left,
              const std::function<bool()>& on_progress) const {
    for (auto last_polled = Clock::now(); !generation.is_done();) {
      open.check_in_time();
      if (const auto now = Clock::now(); now - last_polled >= kPollInterval) {
        if (client_left()) return false;
        last_polled = now;
      }
      generation.advance(kPollInterval);
      if (!on_progress()) return false;
    }
    return true;
  }

  void stream(Generation& generation, const std::function<bool()>& client_left, const HttpResponse::Send& send) try {
    const ReplyFormat format(generation.query());
    follow(generation, client_left, [&] {
      std::string events = format.events(generation.take_deltas());
      if (generation.is_done()) events += format.last_events(generation.usage());
      return send(events);
    });
  } catch (const std::exception& error) {
    send(event(refusal(error).body) + event("[DONE]"));
  }

  void check_may_change_adapters() const {
    if (!settings.adapter_dir.empty()) return;
    throw ApiError({.status = 403}, "adapters can't be changed while this server runs; start it with {}",
                   spell("adapter-dir"));
  }

  HttpResponse load_adapter(const HttpRequest& request) {
    check_may_change_adapters();
    const OpenRequests::Ticket ticket = open.admit();
    Body body(*request.body);
    const std::string name = body.text("lora_name");
    const std::string path = body.text("lora_path");
    const bool in_place = body.flag("load_inplace", false);
    body.refuse_the_rest();
    const fs::path folder = confined_folder(settings.adapter_dir, path);
    const auto warning = models->add(name, folder, in_place);
    if (in_place) engine->release_unused_adapters();
    log::info("Loaded adapter {} from {}", name, folder.string());
    return plain_text(
        fmt::format("Success: LoRA adapter '{}' added successfully.{}", name, warning ? "\nWarning: " + *warning : ""));
  }

  HttpResponse unload_adapter(const HttpRequest& request) {
    check_may_change_adapters();
    const std::string name = Body(*request.body).text("lora_name");
    models->remove(name);
    engine->release_unused_adapters();
    log::info("Unloaded adapter {}", name);
    return plain_text(fmt::format("Success: LoRA adapter '{}' removed successfully.", name));
  }

  const Settings settings;
  infer::Engine* engine = nullptr;
  std::optional<Models> models;
  Metrics metrics;
  OpenRequests open;
  std::map<std::string, Endpoint> endpoints;
  const FindModel find_model = [this](const std::string& name) { return models->find(name); };
  // Large requests, constraints and adapter loads have their own workers, so that an ordinary request never waits
  // behind one.
  Workers readers{2}, large_readers{2}, compilers{4}, loader{1};
  HttpServer http;  // Declared last, since its threads use the other members.
};

Server::Server(Settings settings) : state_(std::make_unique<State>(std::move(settings))) {}

Server::~Server() { state_->open.drain({}); }

int Server::port() const { return state_->http.port(); }

void Server::start(infer::Engine& engine, const std::vector<std::pair<std::string, fs::path>>& adapters) {
  state_->engine = &engine;
  Models& models = state_->models.emplace(state_->settings, engine);
  std::set<std::string> names;
  for (const auto& [name, folder] : adapters) {
    if (!names.insert(name).second)
      throw InputError("{} names {:?} twice; give each its own name", spell("lora-modules"), name);
    models.add(name, folder, false);
    engine.preload(models.find(name).adapter);
  }
  state_->listen();
}

void Server::stop() {
  state_->open.drain(state_->settings.drain);
  state_->http.stop();
}

}  // namespace graft::server
