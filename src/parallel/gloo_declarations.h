// Declarations that stand in for Gloo's headers. LibTorch ships ProcessGroupGloo.hpp and its code, but not the Gloo
// headers that it includes. That header holds Gloo's objects only through pointers, so these declarations are enough to
// compile it. Graft's own code must not use them, because they don't have Gloo's layouts. CMakeLists.txt installs this
// file under the missing headers' names, for backend.cpp alone.
#pragma once

#include <chrono>
#include <string>
#include <vector>

namespace gloo {

class Context {
 public:
  void setTimeout(std::chrono::milliseconds timeout);  // NOLINT(readability-identifier-naming)
};

namespace transport {

class Device;

class UnboundBuffer {
 public:
  virtual ~UnboundBuffer();
};

}  // namespace transport

namespace rendezvous {

class Store {
 public:
  virtual ~Store();
  virtual void set(const std::string& key, const std::vector<char>& value) = 0;
  virtual std::vector<char> get(const std::string& key) = 0;
  virtual void wait(const std::vector<std::string>& keys) = 0;
  virtual void wait(const std::vector<std::string>& keys, const std::chrono::milliseconds& timeout) = 0;
};

}  // namespace rendezvous
}  // namespace gloo
