#include "infer/generator.h"

#include "infer/engine.h"

namespace graft::infer {

std::vector<Reply> generate(Model& model, std::vector<Request> requests, const std::function<void(int32_t)>& on_token) {
  const int64_t positions = model.config().max_positions;
  Limits limits{.waiting = std::ssize(requests)};
  int64_t pages = 0;
  for (const Request& request : requests) {
    const int64_t length = std::min(positions, std::ssize(request.prompt) + request.max_tokens);
    limits.context = std::max(limits.context, length);
    pages += kernels::ceil_div(length, kernels::kPageTokens);
  }
  constexpr int64_t kSnapshots = 2;  // These are enough for a prefix that the requests share.
  const int64_t slots = model.state_bytes() > 0 ? std::min(std::ssize(requests), limits.running) + kSnapshots : 0;
  if (pages > model.pages() || slots > model.state_slots()) model.make_cache(pages, slots);

  Engine engine(model, limits);
  std::vector<Reply> replies(requests.size());
  Replies made = engine.submit(std::move(requests));
  while (engine.step()) {
    for (const Replies::Piece& piece : made.take({})) {
      Reply& reply = replies[piece.index];
      reply.stopped = piece.token.finish == Finish::kStop;
      if (reply.stopped) continue;
      reply.tokens.push_back(piece.token.chosen.id);
      if (on_token) on_token(piece.token.chosen.id);
    }
  }
  made.take({});  // Throws a failure that came with the last tokens.
  return replies;
}

}  // namespace graft::infer
