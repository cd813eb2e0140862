#include "text/chat/jinja/limits.h"

#include "base/error.h"

namespace graft::jinja {

void Budget::overspent() { throw InputError("rendering takes more than the limit of {} steps", kMaxSteps); }

void DepthGuard::too_deep(int limit) { throw InputError("nested deeper than the limit of {} levels", limit); }

void check_text_size(size_t bytes) {
  if (bytes > kMaxTextBytes) throw InputError("a text is longer than the limit of {} MiB", kMaxTextBytes >> 20);
}

void check_item_count(size_t items) {
  if (items > kMaxItems) throw InputError("a list is longer than the limit of {} items", kMaxItems);
}

}  // namespace graft::jinja
