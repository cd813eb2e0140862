#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <span>

namespace graft {

// Says which tokens may come next in one constrained reply. It is for one thread at a time.
class TokenMask {
 public:
  virtual ~TokenMask() = default;

  // Call this before the first token, with the one that the model likes best when it is left free.
  virtual void start(int32_t likeliest) = 0;
  virtual bool allows(int32_t token) = 0;
  // Whether the reply may end here.
  virtual bool is_complete() = 0;
  // Sets the logit of each token that isn't allowed to minus infinity.
  virtual void apply(std::span<float> logits) = 0;
  virtual void advance(int32_t token) = 0;
};

using MakeTokenMask = std::function<std::unique_ptr<TokenMask>()>;

}  // namespace graft
