#include "infer/generator.h"

#include <list>
#include <numeric>

namespace graft::infer {
namespace {

constexpr size_t kSubmittedTogether = 64;

}  // namespace

Limits reserve_cache(Model& model, const std::vector<Request>& requests, int64_t cache_bytes) {
  constexpr int64_t kSnapshots = 2;  // These are enough for a prefix that the requests share.
  Limits limits{.waiting = std::ssize(requests)};
  std::vector<int64_t> pages;
  for (const Request& request : requests) {
    const int64_t length = std::min(model.config().max_positions, std::ssize(request.prompt) + request.max_tokens);
    limits.context = std::max(limits.context, length);
    pages.push_back(kernels::ceil_div(length, kernels::kPageTokens));
  }
  std::ranges::sort(pages, std::greater());
  limits.running = std::min(limits.running, std::ssize(requests));
  if (model.state_bytes() > 0)
    limits.running = std::clamp<int64_t>(cache_bytes / 2 / model.state_bytes(), 1, limits.running);
  const int64_t slots = model.state_bytes() > 0 ? limits.running + kSnapshots : 0;
  const int64_t affordable = (cache_bytes - slots * model.state_bytes()) / std::max<int64_t>(model.page_bytes(), 1);
  const int64_t wanted = std::clamp(affordable, pages[0], std::reduce(pages.begin(), pages.begin() + limits.running));
  // An earlier cache is kept only if it would lead to the same batches as a new one, and so to the same rounding.
  if (wanted > model.pages() || model.pages() > std::max(wanted, affordable) || slots != model.state_slots())
    model.make_cache(wanted, slots);
  return limits;
}

std::vector<Reply> generate(Model& model, std::vector<Request> requests, int64_t cache_bytes,
                            const GenerationHooks& hooks) {
  if (requests.empty()) return {};
  Engine engine(model, reserve_cache(model, requests, cache_bytes));
  std::vector<Reply> replies(requests.size());
  struct Submitted {
    size_t first, unfinished;
    Replies replies;
  };
  std::list<Submitted> open;
  size_t next = 0, finished = 0;
  while (finished < requests.size() && !(hooks.should_stop && hooks.should_stop())) {
    // The queue is kept short, so that a step's cost doesn't grow with the number of requests.
    while (next < requests.size() && std::cmp_less_equal(next - finished, engine.limits().running)) {
      const size_t count = std::min(kSubmittedTogether, requests.size() - next);
      const auto first = std::make_move_iterator(requests.begin() + static_cast<int64_t>(next));
      open.push_back({next, count, engine.submit({first, first + static_cast<int64_t>(count)})});
      next += count;
    }
    engine.step();
    for (Submitted& each : open) {
      for (const Replies::Piece& piece : each.replies.take({})) {
        Reply& reply = replies[each.first + piece.index];
        reply.stopped = piece.token.finish == Finish::kStop;
        reply.sampled_logprob += piece.token.sampled_logprob;
        if (reply.stopped) reply.stop_token = piece.token.chosen.id;
        if (!reply.stopped) reply.tokens.push_back(piece.token.chosen.id);
        if (!reply.stopped && hooks.on_token) hooks.on_token(piece.token.chosen.id);
        if (piece.token.finish == Finish::kNotYet) continue;
        --each.unfinished;
        ++finished;
        if (hooks.on_reply) hooks.on_reply(each.first + piece.index, reply);
      }
    }
    open.remove_if([](const Submitted& each) { return each.unfinished == 0; });
  }
  return replies;
}

}  // namespace graft::infer
