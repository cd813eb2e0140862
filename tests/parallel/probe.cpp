// One rank of a scripted run, for tests/parallel/test_launch.py.
// Usage: ranks_probe SCENE [NAME=NUMBER...]. The scene says what the rank `who` (by default every rank) does wrong.
#include <ATen/ops/arange.h>
#include <ATen/ops/full.h>
#include <unistd.h>

#include <fstream>
#include <map>
#include <numeric>
#include <thread>

#include "base/error.h"
#include "base/log.h"
#include "parallel/world.h"

namespace graft::parallel {
namespace {

using std::chrono::milliseconds;
using std::chrono::seconds;

void expect(bool holds, const char* what) {
  if (!holds) throw Error("{} is wrong", what);
}

// Checks each collective of `group`, whose global ranks are `members`.
void check(const Group& group, int64_t rank, const std::vector<int64_t>& members) {
  expect(group.size() == std::ssize(members) && members[group.rank()] == rank, "a group");
  const int64_t total = std::reduce(members.begin(), members.end());

  std::vector<at::Tensor> partials;
  std::vector<Group::Wait> waits;
  for (const int64_t length : {1, 700'001, 0, 3, 4096}) {
    partials.push_back(at::arange(length, at::kFloat).add(rank));
    waits.push_back(group.start_all_reduce(partials.back()));
  }
  for (size_t i = waits.size(); i-- > 0;) {
    waits[i]();
    expect(partials[i].equal(at::arange(partials[i].numel(), at::kFloat).mul(group.size()).add(total)), "a sum");
  }

  const at::Tensor unattended = at::full({}, rank + 1, at::kLong);
  const Group::Wait wait = group.start_all_reduce(unattended);
  while (unattended.item<int64_t>() != total + group.size()) std::this_thread::sleep_for(milliseconds(1));
  wait();

  const at::Tensor values = at::arange(-1, 2, at::kDouble).mul(rank);
  group.all_reduce_max(values);
  expect(values[0].item<double>() == -members.front() && values[2].item<double>() == members.back(), "a maximum");

  const at::Tensor flat = at::full({group.size() * 5}, -1, at::kBFloat16);
  flat.narrow(0, group.rank() * 5, 5).fill_(rank);
  group.all_gather(flat);
  for (int64_t i = 0; i < flat.numel(); ++i) expect(flat[i].item<int64_t>() == members[i / 5], "a shared piece");

  // The two are in flight at once, as a fully sharded backward pass has them.
  constexpr int64_t kPiece = 300'001;
  const at::Tensor terms = at::arange(group.size() * kPiece, at::kDouble).add(rank);
  const at::Tensor pieces = at::full({group.size(), kPiece}, rank, at::kLong);
  const Group::Wait scattered =
      group.start_reduce_scatter(terms, [](int64_t bytes) { return at::full({bytes}, 255, at::kByte); });
  group.all_gather(pieces);
  scattered();
  const at::Tensor sums = at::arange(group.rank() * kPiece, (group.rank() + 1) * kPiece, at::kDouble);
  expect(terms.narrow(0, group.rank() * kPiece, kPiece).equal(sums.mul(group.size()).add(total)), "a scattered sum");
  for (int64_t i = 0; i < group.size(); ++i) expect(pieces[i].eq(members[i]).all().item<bool>(), "a gathered piece");
}

void check_all(const Groups& groups, const Launch& launch, int64_t tensor_size) {
  std::vector<int64_t> all, tensor, data;
  for (int64_t other = 0; other < launch.size; ++other) {
    all.push_back(other);
    if (other / tensor_size == launch.rank / tensor_size) tensor.push_back(other);
    if (other % tensor_size == launch.rank % tensor_size) data.push_back(other);
  }
  check(groups.all, launch.rank, all);
  check(groups.tensor, launch.rank, tensor);
  check(groups.data, launch.rank, data);
}

int play(std::span<const std::string> arguments) {
  const std::string& scene = arguments[0];
  std::map<std::string, int64_t> numbers{{"nproc", 0}, {"tensor", 1}, {"who", -1}, {"silence", 15}, {"arrival", 60}};
  for (const std::string& word : arguments.subspan(1))
    numbers.at(word.substr(0, word.find('='))) = std::stoll(word.substr(word.find('=') + 1));
  const auto nproc = numbers["nproc"] == 0 ? std::nullopt : std::optional(numbers["nproc"]);
  if (const auto status = start_local_ranks(nproc, arguments)) return *status;

  Launch launch = detect_launch();
  launch.timeouts = {seconds(numbers["arrival"]), seconds(numbers["silence"])};
  const bool chosen = numbers["who"] == launch.rank || numbers["who"] < 0;
  if (scene == "refuse-early" && chosen) throw InputError("no such file");
  const World world(launch, numbers["tensor"], _exit);
  const Groups groups = world.groups();
  check_all(groups, launch, numbers["tensor"]);
  fmt::print("rank {} of {}, {} here, {} threads\n", launch.rank, launch.size, launch.local_size, launch.threads());
  std::fflush(stdout);

  const at::Tensor zeros = at::full({1000}, 0.0);
  if (scene == "refuse" && chosen) throw InputError("no such file");
  if (scene == "fail" && chosen) {
    std::ignore = groups.all.start_all_reduce(zeros);
    throw Error("the disk is full");
  }
  if (scene == "log-as-nccl")
    std::ofstream(std::getenv("NCCL_DEBUG_FILE")) << "NCCL INFO of rank " << launch.rank << '\n';
  if (scene == "leave" && chosen) return 0;
  if (scene == "dawdle" && chosen) std::this_thread::sleep_for(2 * launch.timeouts.silence);
  for (; scene == "work"; std::this_thread::sleep_for(milliseconds(20))) groups.tensor.all_reduce(zeros);
  groups.data.all_reduce(zeros);
  return 0;
}

}  // namespace
}  // namespace graft::parallel

int main(int argc, char** argv) {
  try {
    return graft::parallel::play(std::vector<std::string>(argv + 1, argv + argc));
  } catch (const std::exception& error) {
    graft::log::info("error: {}", error.what());
    return dynamic_cast<const graft::InputError*>(&error) != nullptr ? 2 : 1;
  }
}
