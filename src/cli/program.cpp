#include "cli/program.h"

#include <c10/util/Exception.h>
#include <fcntl.h>
#include <unistd.h>

#include <csignal>
#include <cstdio>

#include "base/error.h"
#include "base/log.h"
#include "cli/bus_error.h"
#include "workflows/stop.h"

namespace graft::cli {
namespace {

int fail(int status, const char* message) {
  log::info("error: {}", message);
  return status;
}

// A new file takes the lowest free descriptor. If standard error were closed, messages would be written into that file.
void open_closed_standard_streams() {
  for (const int stream : {STDIN_FILENO, STDOUT_FILENO, STDERR_FILENO}) {
    if (fcntl(stream, F_GETFD) < 0) open("/dev/null", O_RDWR);
  }
}

}  // namespace

int run_program(int (*dispatch)(Arguments), int argc, char** argv) {
  open_closed_standard_streams();
  std::signal(SIGXFSZ, SIG_IGN);  // A file-size limit is then a write error, with a message, like a full disk.
  stop_cleanly_on_truncated_files();
  try {
    const int status = dispatch(std::vector<std::string>(argv + 1, argv + argc));
    return std::fflush(stdout) == 0 ? status : fail(1, "standard output can't be written");
  } catch (const workflows::Interrupted& stop) {
    return fail(128 + stop.signal, "interrupted; nothing was exported");
  } catch (const InputError& error) {
    return fail(2, error.what());
  } catch (const c10::Error& error) {
    return fail(1, error.what_without_backtrace());
  } catch (const std::bad_alloc&) {
    return fail(1, "out of memory; set --max-memory to what this machine can give");
  } catch (const std::exception& error) {
    return fail(1, error.what());
  }
}

}  // namespace graft::cli
