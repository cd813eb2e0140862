// Child processes, and the descriptors and variables that they are given.
#pragma once

#include <sys/types.h>

#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <utility>
#include <vector>

namespace graft {

// Owns a file descriptor, or none.
class Descriptor {
 public:
  Descriptor() = default;
  explicit Descriptor(int number) : number_(number) {}
  Descriptor(Descriptor&& other) noexcept : number_(std::exchange(other.number_, -1)) {}
  Descriptor& operator=(Descriptor&& other) noexcept {
    std::swap(number_, other.number_);
    return *this;
  }
  ~Descriptor();

  static Descriptor copy_of(int number);
  static Descriptor null();       // Reads as empty, and discards what is written.
  static Descriptor in_memory();  // A file with no name. Unlike a pipe, it never makes its writer wait.

  int number() const { return number_; }
  explicit operator bool() const { return number_ >= 0; }
  std::string contents() const;  // Reads a file from its start.

 private:
  int number_ = -1;
};

using Variables = std::map<std::string, std::string>;

Variables environment();  // It includes the variables that are set but empty.

// A running program. It has a process group of its own, so a terminal's signals reach it only if they are passed on.
// It is killed when this object is destroyed, or when the thread that started it ends, even by SIGKILL.
class ChildProcess {
 public:
  struct Command {
    std::filesystem::path program;
    std::vector<std::string> arguments;
    Variables variables;
    // The child gets no descriptors but these.
    int input = 0;
    int output = 1;
    int errors = 2;
    std::vector<int> inherited;  // They keep their numbers.
  };
  struct End {
    int status = 0;
    int signal = 0;  // The signal that killed it, or 0.
  };

  explicit ChildProcess(const Command& command);
  ChildProcess(const ChildProcess&) = delete;
  ChildProcess& operator=(const ChildProcess&) = delete;
  ~ChildProcess();

  void send(int signal) const;
  std::optional<End> end();  // Returns nothing while the process still runs.

 private:
  pid_t id_ = 0;
  std::optional<End> end_;
};

// The command that runs this Python code, in the interpreter that GRAFT_PYTHON names, or else in python3. The Python
// API and the wheel's commands set that variable to their own interpreter.
ChildProcess::Command python_command(const std::string& code);

}  // namespace graft
