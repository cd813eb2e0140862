// The module graft._jobs, on which graft.trainer is built. Results are returned as the JSON that `graft job --json`
// prints.
#include <nanobind/nanobind.h>
#include <nanobind/stl/function.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/unique_ptr.h>
#include <nanobind/stl/vector.h>

#include "jobs/client.h"
#include "jobs/local/supervisor.h"

namespace graft::jobs {
namespace {

namespace nb = nanobind;
using WithoutGil = nb::call_guard<nb::gil_scoped_release>;
using Name = const std::string&;

std::string dumped(const Json& value) { return value.dump(-1, ' ', false, Json::error_handler_t::replace); }

Json summary_of(const Runtime& runtime) { return runtime.summary(); }

template <class Item>
std::string dumped_list(const std::vector<Item>& items) {
  Json list = Json::array();
  for (const Item& item : items) list.push_back(summary_of(item));
  return dumped(list);
}

// Raises the same exception types as Kubeflow's SDK, where a missing or taken name is a RuntimeError.
void raise_in_python(const std::exception_ptr& thrown, void* /*payload*/) {
  try {
    std::rethrow_exception(thrown);
  } catch (const NameError& error) {
    PyErr_SetString(PyExc_RuntimeError, error.what());
  } catch (const InputError& error) {
    PyErr_SetString(PyExc_ValueError, error.what());
  } catch (const TimeoutError& error) {
    PyErr_SetString(PyExc_TimeoutError, error.what());
  }
}

void bind_request(nb::module_& module) {
  nb::class_<Trainer>(module, "Trainer")
      .def(nb::init<>())
      .def_rw("name", &Trainer::name)
      .def_rw("frameworks", &Trainer::frameworks)
      .def_rw("script", &Trainer::script)
      .def_rw("command", &Trainer::command)
      .def_rw("starts_workers", &Trainer::starts_workers)
      .def_rw("framework_args", &Trainer::framework_args)
      .def_rw("num_nodes", &Trainer::num_nodes, nb::arg().none())
      .def_rw("num_proc_per_node", &Trainer::num_proc_per_node, nb::arg().none())
      .def_rw("resources_per_node", &Trainer::resources_per_node)
      .def_rw("image", &Trainer::image);
  nb::class_<Request>(module, "Request")
      .def(nb::init<>())
      .def_rw("name", &Request::name)
      .def_rw("trainer", &Request::trainer)
      .def("set_variables", [](Request& self, const Pairs& env) { self.config.env = env; })
      .def("set_packages",
           [](Request& self, const Words& packages, const Words& index_urls, bool quiet, bool install_as_user) {
             self.config.packages = packages;
             self.config.pip = {index_urls, quiet, install_as_user};
           })
      .def("set_initializer", [](Request& self, Name kind, Name uri, const Pairs& env,
                                 const Pairs& settings) { self.initializers[kind] = {uri, env, settings}; })
      .def("set_patch", [](Request& self, Name json) { self.patch = parse_json(json, "options"); });
}

void bind_client(nb::module_& module) {
  nb::class_<Runtime>(module, "Runtime").def("summary", [](const Runtime& self) { return dumped(self.summary()); });
  nb::class_<Log>(module, "Log").def("read", [](Log& self) -> nb::object {
    std::optional<std::string> bytes;
    {
      const nb::gil_scoped_release others_may_run;
      bytes = self.read();
    }
    if (!bytes) return nb::none();
    return nb::bytes(bytes->data(), bytes->size());
  });

  const auto construct = [](Client* self, Name backend, Name config_file, Name context, Name name_space, Name folder,
                            const Words& supervisor, Name programs, bool keep_packages) {
    new (self) Client({backend, {config_file, context, name_space}, {folder, supervisor, programs, keep_packages}});
  };
  const auto wait = [](const Client& self, Name name, const Words& statuses, double timeout, double interval,
                       const std::function<void(std::string)>& on_poll, const std::function<void(double)>& sleep) {
    const auto pass_on = [&](const Job& job) { on_poll(dumped(summary_of(job))); };
    return dumped(summary_of(self.wait(name, {statuses, timeout, interval, pass_on, sleep})));
  };
  const auto check = [](const Client& self, const Request& request, const Runtime& runtime) {
    return as_yaml(self.check(request, runtime).job);
  };
  const auto runtimes = [](const Client& self) { return dumped_list(self.runtimes()); };
  const auto jobs = [](const Client& self, Name runtime) { return dumped_list(self.jobs(runtime)); };
  const auto job = [](const Client& self, Name name) { return dumped(summary_of(self.job(name))); };
  const auto events = [](const Client& self, Name name) { return dumped_list(self.events(name)); };
  nb::class_<Client>(module, "Client")
      .def("__init__", construct)
      .def("runtimes", runtimes, WithoutGil())
      .def("runtime", &Client::runtime, WithoutGil())
      .def("runtime_for", &Client::runtime_for, WithoutGil())
      .def("check", check, WithoutGil())
      .def("submit", &Client::submit, WithoutGil())
      .def("jobs", jobs, WithoutGil())
      .def("job", job, WithoutGil())
      .def("log", &Client::log, WithoutGil(), nb::keep_alive<0, 1>())
      .def("events", events, WithoutGil())
      .def("wait", wait, WithoutGil())
      .def("remove", &Client::remove, WithoutGil());
}

}  // namespace
}  // namespace graft::jobs

NB_MODULE(_jobs, module) {
  nanobind::register_exception_translator(graft::jobs::raise_in_python);
  graft::jobs::bind_request(module);
  graft::jobs::bind_client(module);
  module.def("supervise", graft::jobs::supervise);
}
