// hub_probe model|tokenizer|data SOURCE: prints what the hub library resolves, a line each.
// Exit status: 2 for an InputError, 3 for Unreachable, 1 for another Error.
#include <cstdio>
#include <string_view>

#include "data/sources/remote.h"
#include "hub/hub.h"

namespace {

int report(const graft::Error& error, int status) {
  std::fprintf(stderr, "error: %s\n", error.what());
  return status;
}

}  // namespace

int main(int argc, char** argv) try {
  namespace hub = graft::hub;
  if (argc != 3) throw graft::InputError("usage: hub_probe model|tokenizer|data SOURCE");
  const std::string_view kind = argv[1];
  if (kind == "data") {
    for (const auto& path : graft::data::fetch_data(argv[2], graft::data::Split::kTrain)) std::puts(path.c_str());
    return 0;
  }
  const auto model =
      hub::resolve_model(argv[2], kind == "model" ? hub::ModelFiles::kAll : hub::ModelFiles::kWithoutWeights);
  std::puts(model.path.c_str());
  std::puts(model.pinned().c_str());
  return 0;
} catch (const graft::InputError& error) {
  return report(error, 2);
} catch (const graft::hub::Unreachable& error) {
  return report(error, 3);
} catch (const graft::Error& error) {
  return report(error, 1);
}
