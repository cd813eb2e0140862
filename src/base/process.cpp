#include "base/process.h"

#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <cstring>

#include "base/error.h"

namespace graft {
namespace {

Descriptor checked(int64_t number, const char* what) {
  if (number < 0) throw Error("can't open {}: {}", what, std::strerror(errno));
  return Descriptor(static_cast<int>(number));
}

std::vector<char*> c_strings(std::vector<std::string>& strings) {
  std::vector<char*> pointers;
  pointers.reserve(strings.size() + 1);
  for (std::string& string : strings) pointers.push_back(string.data());
  pointers.push_back(nullptr);
  return pointers;
}

std::vector<int> open_descriptors() {
  std::vector<int> numbers;
  for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd"))
    numbers.push_back(std::stoi(entry.path().filename()));
  return numbers;
}

// Runs between fork and exec, where nothing may allocate or lock.
void prepare_child(const ChildProcess::Command& command, const std::vector<int>& open, pid_t parent) {
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  if (getppid() != parent) _exit(1);  // The parent died before prctl took effect.
  setpgid(0, 0);
  std::signal(SIGTTOU, SIG_IGN);  // Outside the terminal's foreground group, writing to it could stop the child.
  sigset_t none;
  sigemptyset(&none);
  sigprocmask(SIG_SETMASK, &none, nullptr);

  dup2(command.input, STDIN_FILENO);
  dup2(command.output, STDOUT_FILENO);
  dup2(command.errors, STDERR_FILENO);
  for (const int number : open) {
    if (number > STDERR_FILENO) fcntl(number, F_SETFD, FD_CLOEXEC);
  }
  for (const int number : command.inherited) fcntl(number, F_SETFD, 0);
}

}  // namespace

Descriptor::~Descriptor() {
  if (number_ >= 0) close(number_);
}

Descriptor Descriptor::copy_of(int number) { return Descriptor(fcntl(number, F_DUPFD_CLOEXEC, STDERR_FILENO + 1)); }

Descriptor Descriptor::null() { return checked(open("/dev/null", O_RDWR | O_CLOEXEC), "/dev/null"); }

Descriptor Descriptor::in_memory() {
  constexpr unsigned kCloseOnExec = 1;  // MFD_CLOEXEC. Old C libraries have neither that nor the function.
  return checked(syscall(SYS_memfd_create, "graft", kCloseOnExec), "a file in memory");
}

std::string Descriptor::contents() const {
  std::string text;
  std::array<char, 4096> piece{};
  for (ssize_t bytes = 0; (bytes = pread(number_, piece.data(), piece.size(), std::ssize(text))) > 0;)
    text.append(piece.data(), bytes);
  return text;
}

Variables environment() {
  Variables variables;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    if (const char* equals = std::strchr(*entry, '='))
      variables.emplace(std::string(*entry, equals - *entry), equals + 1);
  }
  return variables;
}

ChildProcess::ChildProcess(const Command& command) {
  std::vector<std::string> words{command.program.string()};
  words.insert(words.end(), command.arguments.begin(), command.arguments.end());
  std::vector<std::string> assignments;
  for (const auto& [name, value] : command.variables) assignments.push_back(fmt::format("{}={}", name, value));
  const std::vector<char*> argv = c_strings(words);
  const std::vector<char*> envp = c_strings(assignments);
  const std::vector<int> open = open_descriptors();
  const auto cannot_start = [&](int error) { return Error("can't start {}: {}", words[0], std::strerror(error)); };

  // A successful exec closes this pipe; a failed one writes its errno there.
  std::array<int, 2> ends{};
  if (pipe2(ends.data(), O_CLOEXEC) != 0) throw cannot_start(errno);
  const Descriptor failure(ends[0]);
  Descriptor child_end(ends[1]);

  std::signal(SIGCHLD, SIG_DFL);  // If it was inherited as ignored, exit statuses would be thrown away.
  const pid_t parent = getpid();
  id_ = fork();
  if (id_ < 0) throw cannot_start(errno);
  if (id_ == 0) {
    prepare_child(command, open, parent);
    execve(argv[0], argv.data(), envp.data());
    const int error = errno;
    _exit(write(child_end.number(), &error, sizeof error) < 0 ? 1 : 127);
  }
  child_end = Descriptor();
  if (int error = 0; TEMP_FAILURE_RETRY(read(failure.number(), &error, sizeof error)) > 0) {
    waitpid(id_, nullptr, 0);
    throw cannot_start(error);
  }
}

ChildProcess::~ChildProcess() {
  if (end_) return;
  send(SIGKILL);
  TEMP_FAILURE_RETRY(waitpid(id_, nullptr, 0));
}

void ChildProcess::send(int signal) const {
  if (!end_) kill(id_, signal);
}

std::optional<ChildProcess::End> ChildProcess::end() {
  if (int status = 0; !end_ && waitpid(id_, &status, WNOHANG) == id_)
    end_ = WIFSIGNALED(status) ? End{128 + WTERMSIG(status), WTERMSIG(status)} : End{WEXITSTATUS(status)};
  return end_;
}

ChildProcess::Command python_command(const std::string& code) {
  Variables variables = environment();
  const std::string python = variables.contains("GRAFT_PYTHON") ? variables["GRAFT_PYTHON"] : "python3";
  // With -c, Python would import from the current folder, whose files may have the names of packages.
  const std::string safe_code = "import sys; sys.path[:] = filter(None, sys.path)\n" + code;
  return {.program = "/usr/bin/env", .arguments = {python, "-c", safe_code}, .variables = std::move(variables)};
}

}  // namespace graft
