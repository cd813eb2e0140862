#include "workflows/rollouts/python_rewards.h"

#include <poll.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <array>

#include "base/spelling.h"

namespace graft::workflows {
namespace {

using Clock = std::chrono::steady_clock;

constexpr const char* kServer =
#include "reward_server.inc"
    ;
constexpr const char* kCallerVariable = "GRAFT_REWARD_SOCKET";

Descriptor connect_to_caller() {
  sockaddr_un address{.sun_family = AF_UNIX};
  environment()[kCallerVariable].copy(address.sun_path, sizeof address.sun_path - 1);
  Descriptor connection(socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0));
  if (address.sun_path[0] == 0 ||
      connect(connection.number(), reinterpret_cast<const sockaddr*>(&address), sizeof address) != 0)
    throw Error("was a function of the Python program that started the run; give it to graft.train again");
  return connection;
}

}  // namespace

PythonRewards::PythonRewards(const std::string& file) {
  if (file.empty()) {
    socket_ = connect_to_caller();
    return;
  }
  if (!fs::is_regular_file(file)) throw Error("there is no such file");
  std::array<int, 2> ends{};
  if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) != 0)
    throw Error("no socket could be made: {}", std::generic_category().message(errno));
  socket_ = Descriptor(ends[0]);
  const Descriptor other_end(ends[1]), no_input = Descriptor::null();
  ChildProcess::Command command = python_command(kServer);
  command.arguments.insert(command.arguments.end(), {file, std::to_string(other_end.number())});
  command.input = no_input.number();
  command.output = STDERR_FILENO;  // What a function prints must not mix with the run's result.
  command.inherited = {other_end.number()};
  process_.emplace(command);
}

// Each message is one line of JSON.
Json PythonRewards::exchange(const Json& request, Clock::time_point deadline) {
  const std::string line = request.dump() + "\n";
  std::string_view unsent = line;
  std::string reply;
  std::array<char, 1 << 16> buffer{};
  while (!reply.ends_with('\n')) {
    const auto left = std::chrono::ceil<std::chrono::milliseconds>(deadline - Clock::now()).count();
    if (left <= 0) throw RewardFailure(fmt::format("it took longer than {} allows", spell("reward-timeout")), {});
    pollfd ready{socket_.number(), static_cast<int16_t>(unsent.empty() ? POLLIN : POLLOUT)};
    if (poll(&ready, 1, static_cast<int>(left)) <= 0) continue;
    const ssize_t count = unsent.empty()
                              ? recv(socket_.number(), buffer.data(), buffer.size(), MSG_DONTWAIT)
                              : send(socket_.number(), unsent.data(), unsent.size(), MSG_DONTWAIT | MSG_NOSIGNAL);
    if (count < 0 && (errno == EINTR || errno == EAGAIN)) continue;
    if (count <= 0) throw RewardFailure("Python ended, or didn't start; GRAFT_PYTHON names the interpreter to use", {});
    if (unsent.empty()) {
      reply.append(buffer.data(), count);
    } else {
      unsent.remove_prefix(count);
    }
  }
  Json parsed = parse_json(reply, "the reward's reply");
  if (!parsed.contains("error")) return parsed;
  throw RewardFailure(parsed["error"],
                      parsed["row"].is_null() ? std::nullopt : std::optional(parsed["row"].get<size_t>()));
}

void PythonRewards::check(const std::string& function, double seconds) {
  constexpr double kLeastSecondsToImport = 300;  // A file may load a model, however quickly it must then answer.
  const std::chrono::duration<double> patience(std::max(seconds, kLeastSecondsToImport));
  exchange({{"function", function}}, Clock::now() + std::chrono::duration_cast<Clock::duration>(patience));
}

RewardValues PythonRewards::call(const std::string& function, const RewardQuery& query) {
  Json rows = Json::array();
  for (const data::RewardInputs& row : query.rows) rows.push_back({{"prompt", row.prompt}, {"columns", row.columns}});
  const Json reply = exchange({{"function", function},
                               {"rows", rows},
                               {"texts", query.texts},
                               {"ids", query.ids},
                               {"state", {{"global_step", query.steps_done}, {"max_steps", query.steps}}},
                               {"seconds", std::chrono::duration<double>(query.deadline - Clock::now()).count()}},
                              query.deadline);
  RewardValues scored{.extra_columns = reply.at("extra")};
  for (const Json& value : reply.at("values"))
    scored.values.push_back(value.is_null() ? std::nullopt : std::optional(value.get<double>()));
  for (const auto& [name, value] : reply.at("metrics").items()) scored.metrics.emplace_back(name, value.get<double>());
  return scored;
}

}  // namespace graft::workflows
