// Reads the environment variables that each launcher sets.
#include "parallel/launch.h"

#include <algorithm>
#include <charconv>
#include <regex>

#include "base/error.h"
#include "base/random.h"
#include "base/spelling.h"
#include "base/system.h"
#include "parallel/node.h"
#include "parallel/socket.h"

namespace graft::parallel {
namespace {

constexpr int64_t kMostRanks = 1 << 20;
constexpr int64_t kMostLocalRanks = 1024;
constexpr int64_t kLastPort = 65535;
constexpr int kTorchrunPort = 29500;

// Reads one launcher's variables. `marker` is the variable whose presence identifies that launcher, and errors name it.
// An empty value counts as unset.
class Reader {
 public:
  Reader(const Variables& variables, std::string marker) : variables_(variables), marker_(std::move(marker)) {}

  explicit operator bool() const { return has(marker_); }
  bool has(const std::string& name) const { return !text(name, "").empty(); }

  std::string text(const std::string& name, const std::string& otherwise) const {
    const auto found = variables_.find(name);
    return found == variables_.end() || found->second.empty() ? otherwise : found->second;
  }
  std::string text(const std::string& name) const {
    if (has(name)) return text(name, "");
    throw InputError("{} is {}, but {} isn't set; set both, or neither", marker_, text(marker_, "not set"), name);
  }

  int64_t number(const std::string& name, int64_t least, int64_t most) const {
    const std::string digits = text(name);
    int64_t value = 0;
    const auto [end, error] = std::from_chars(digits.data(), digits.data() + digits.size(), value);
    if (error != std::errc() || end != digits.data() + digits.size() || value < least || value > most)
      throw InputError("{} is '{}', but must be a whole number from {} to {}", name, digits, least, most);
    return value;
  }
  int64_t number(const std::string& name, int64_t least, int64_t most, int64_t otherwise) const {
    return has(name) ? number(name, least, most) : otherwise;
  }
  int port(const std::string& name) const { return static_cast<int>(number(name, 1, kLastPort)); }
  std::optional<int> descriptor(const std::string& name) const {
    return has(name) ? std::optional(static_cast<int>(number(name, 0, kMostRanks))) : std::nullopt;
  }

  // Reads a rank, which must be less than `count`.
  int64_t index(const std::string& name, const std::string& count_name, int64_t count) const {
    const int64_t value = number(name, 0, kMostRanks);
    if (value < count) return value;
    throw InputError("{} is {}, but must be below {}, which is {}", name, value, count_name, count);
  }

 private:
  const Variables& variables_;
  std::string marker_;
};

struct RankVariables {
  const char* rank;
  const char* size;
  const char* local_rank;
  const char* local_size;
};

constexpr RankVariables kTorchrun{"RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"};
constexpr RankVariables kOpenMpi{"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK",
                                 "OMPI_COMM_WORLD_LOCAL_SIZE"};
constexpr RankVariables kMpich{"PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"};
// An sbatch script has SLURM_PROCID and SLURM_NTASKS too, but only srun's tasks have the step's variables.
constexpr RankVariables kSlurm{"SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", "SLURM_STEP_TASKS_PER_NODE"};

Launch read_rank(const Reader& read, const RankVariables& names) {
  const int64_t size = read.number(names.size, 1, kMostRanks);
  return {.rank = read.index(names.rank, names.size, size), .size = size};
}

void read_local_rank(const Reader& read, const RankVariables& names, int64_t local_size, Launch& launch) {
  if (local_size > launch.size) {
    throw InputError("{} puts {} ranks on this machine, but {} is {}", names.local_size, local_size, names.size,
                     launch.size);
  }
  launch.local_size = local_size;
  launch.local_rank = read.index(names.local_rank, names.local_size, local_size);
}

Launch from_torchrun(const Reader& read) {
  Launch launch = read_rank(read, kTorchrun);
  launch.notices = read.descriptor(kNoticesVariable);
  if (launch.size == 1) return launch;
  launch.rendezvous.file = read.descriptor(kStoreVariable);
  if (!launch.rendezvous.file) {
    launch.rendezvous = {.host = read.text("MASTER_ADDR"),
                         .port = read.port("MASTER_PORT"),
                         .job = read.text("TORCHELASTIC_RESTART_COUNT", "0"),
                         .served = read.text("TORCHELASTIC_USE_AGENT_STORE", "") == "True"};
  }
  if (read.has(kTorchrun.local_size)) {
    read_local_rank(read, kTorchrun, read.number(kTorchrun.local_size, 1, kMostRanks), launch);
  } else if (is_loopback(launch.rendezvous.host)) {
    launch.local_rank = launch.rank;
    launch.local_size = launch.size;
  }
  return launch;
}

// mpirun and srun provide no port, so one is hashed from the job's id, below the kernel's range of ephemeral ports.
Rendezvous rendezvous_of_job(const Reader& read, const Launch& launch, const std::string& first_host,
                             const std::string& job) {
  const std::string host = read.text("MASTER_ADDR", launch.local_size == launch.size ? kLoopback : first_host);
  if (host.empty()) {
    throw InputError(
        "the ranks are on several machines, but MASTER_ADDR isn't set; give them rank 0's host, as in "
        "`mpirun -x MASTER_ADDR=HOST`");
  }
  const int port = read.has("MASTER_PORT") ? read.port("MASTER_PORT") : 20000 + static_cast<int>(derive(0, job) % 9000);
  return {host, port, job};
}

Launch from_mpirun(const Reader& read, const RankVariables& names) {
  Launch launch = read_rank(read, names);
  read_local_rank(read, names, read.number(names.local_size, 1, kMostRanks), launch);
  launch.rendezvous = rendezvous_of_job(read, launch, "", read.text("PMIX_NAMESPACE", ""));
  // mpirun may have bound this rank to its own cores, so divide the cores from before that binding, not the bound ones.
  launch.cores = unbound_cores() / launch.local_size;
  return launch;
}

// Parses Slurm's task counts, in which "2(x3),1" means three nodes of two tasks and then one node of one.
int64_t tasks_on_node(const std::string& counts, int64_t node) {
  const std::regex run(R"((\d{1,9})(?:\(x(\d{1,9})\))?(?:,|$))");
  int64_t nodes = 0;
  std::smatch match;
  for (std::string rest = counts; std::regex_search(rest, match, run, std::regex_constants::match_continuous);
       rest = match.suffix()) {
    nodes += match[2].matched ? std::stoll(match[2]) : 1;
    if (node < nodes) return std::stoll(match[1]);
  }
  throw InputError("{} is '{}', which has no count for SLURM_NODEID {}", kSlurm.local_size, counts, node);
}

// Returns the first host of a Slurm node list. For "rack[2-3]-n[07-09,12],login" that is rack2-n07.
std::string first_host(const std::string& list) {
  const std::string firsts = std::regex_replace(list, std::regex(R"(\[(\d+)[-,\d]*\])"), "$1");
  std::string host = firsts.substr(0, firsts.find(','));
  if (host.empty() || host.find_first_of("[]") != std::string::npos)
    throw InputError("SLURM_STEP_NODELIST is '{}', which isn't a list of hosts; set MASTER_ADDR to rank 0's", list);
  return host;
}

Launch from_srun(const Reader& read) {
  Launch launch = read_rank(read, kSlurm);
  if (launch.size == 1) return launch;
  const int64_t node = read.number("SLURM_NODEID", 0, kMostRanks);
  read_local_rank(read, kSlurm, tasks_on_node(read.text(kSlurm.local_size), node), launch);
  const std::string host = read.has("MASTER_ADDR") ? "" : first_host(read.text("SLURM_STEP_NODELIST"));
  launch.rendezvous =
      rendezvous_of_job(read, launch, host, read.text("SLURM_JOB_ID") + "." + read.text("SLURM_STEP_ID"));
  const int64_t on_node = read.number("SLURM_CPUS_ON_NODE", 1, kMostRanks, unbound_cores());
  launch.cores = read.number("SLURM_CPUS_PER_TASK", 1, kMostRanks, on_node / launch.local_size);
  return launch;
}

// Launchers nest, as in `srun torchrun`, so the innermost is tried first.
Launch from_any_launcher(const Variables& variables) {
  if (const Reader read(variables, kTorchrun.rank); read) return from_torchrun(read);
  if (const Reader read(variables, kOpenMpi.rank); read) return from_mpirun(read, kOpenMpi);
  if (const Reader read(variables, kMpich.local_size); read) return from_mpirun(read, kMpich);
  if (const Reader read(variables, kSlurm.size); read) return from_srun(read);
  return {};
}

int64_t ranks_per_node(const Reader& read, const CountGpus& count_gpus) {
  const std::string name = "PET_NPROC_PER_NODE";
  const std::string value = read.text(name, "auto");
  if (value == "auto") return std::max<int64_t>(count_gpus ? count_gpus() : 0, 1);
  return value == "cpu" ? usable_cores() : read.number(name, 1, kMostLocalRanks);
}

}  // namespace

int Launch::threads() const {
  const int64_t usable = usable_cores();
  return static_cast<int>(std::clamp<int64_t>(cores.value_or(usable / local_size), 1, usable));
}

Launch detect_launch(const Variables& variables) {
  Launch launch = from_any_launcher(variables);
  // Without this check, processes that have WORLD_SIZE but no rank would each train a separate copy.
  if (const Reader read(variables, kTorchrun.size); read && read.number(kTorchrun.size, 1, kMostRanks) != launch.size) {
    throw InputError("WORLD_SIZE is {}, but RANK isn't set, and {}; set both, or neither", read.text(kTorchrun.size),
                     launch.size == 1 ? "no launcher gave a rank" : fmt::format("{} ranks were started", launch.size));
  }
  Rendezvous& rendezvous = launch.rendezvous;
  if (launch.local_size == launch.size && !rendezvous.served) rendezvous.host = kLoopback;
  return launch;
}

std::optional<Node> detect_node(std::optional<int64_t> nproc, const Variables& variables, const CountGpus& count_gpus) {
  if (nproc && (*nproc < 1 || *nproc > kMostLocalRanks))
    throw InputError("{} is {}, but must be from 1 to {}", spell("nproc"), *nproc, kMostLocalRanks);
  const Reader read(variables, "PET_NNODES");
  if (read.has(kNoticesVariable)) return std::nullopt;

  // PET_* variables alone don't show that this process is a pod's entry point, because torchrun's ranks inherit them. A
  // PyTorchJob's pod has RANK and WORLD_SIZE too, but no LOCAL_RANK.
  const bool in_pod = (read || read.has("PET_NPROC_PER_NODE") || read.has("PET_NODE_RANK")) &&
                      !read.has(kTorchrun.local_rank) && !read.has(kOpenMpi.rank);
  if (!in_pod) {
    const Launch launch = detect_launch(variables);
    if (launch.size == 1) return nproc > 1 ? std::optional(Node{*nproc}) : std::nullopt;
    if (!nproc || *nproc == launch.local_size) return std::nullopt;
    throw InputError("{} is {}, but a launcher has started {} ranks already, {} on this machine; leave it out",
                     spell("nproc"), *nproc, launch.size, launch.local_size);
  }

  Node node{.ranks = nproc ? *nproc : ranks_per_node(read, count_gpus),
            .nodes = read.number("PET_NNODES", 1, kMostRanks, 1)};
  if (node.nodes > 1 || read.has("PET_NODE_RANK")) node.index = read.index("PET_NODE_RANK", "PET_NNODES", node.nodes);
  if (node.nodes == 1) return node.ranks > 1 ? std::optional(node) : std::nullopt;
  node.rendezvous = {read.text("PET_MASTER_ADDR"),
                     read.has("PET_MASTER_PORT") ? read.port("PET_MASTER_PORT") : kTorchrunPort};
  return node;
}

}  // namespace graft::parallel
