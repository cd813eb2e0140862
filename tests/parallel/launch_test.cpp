#include <gmock/gmock.h>

#include <random>

#include "base/error.h"
#include "base/system.h"
#include "parallel/node.h"

namespace graft::parallel {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::ThrowsMessage;

// Returns `variables` with `changes` applied. An empty value counts as unset.
Variables with(Variables variables, const Variables& changes) {
  for (const auto& [name, value] : changes) variables[name] = value;
  return variables;
}

Variables torchrun() {
  return {{"RANK", "5"},           {"WORLD_SIZE", "8"},     {"LOCAL_RANK", "1"},
          {"MASTER_ADDR", "head"}, {"MASTER_PORT", "4000"}, {"LOCAL_WORLD_SIZE", "4"}};
}

Variables mpirun() {
  return {{"OMPI_COMM_WORLD_RANK", "1"},
          {"OMPI_COMM_WORLD_SIZE", "2"},
          {"OMPI_COMM_WORLD_LOCAL_RANK", "1"},
          {"OMPI_COMM_WORLD_LOCAL_SIZE", "2"},
          {"PMIX_NAMESPACE", "job@1"}};
}

Variables sbatch() { return {{"SLURM_JOB_ID", "77"}, {"SLURM_NTASKS", "7"}, {"SLURM_PROCID", "0"}}; }

Variables srun() {
  return with(sbatch(), {{"SLURM_PROCID", "5"},
                         {"SLURM_LOCALID", "1"},
                         {"SLURM_NODEID", "2"},
                         {"SLURM_STEP_ID", "0"},
                         {"SLURM_STEP_NUM_TASKS", "7"},
                         {"SLURM_STEP_TASKS_PER_NODE", "2(x3),1"},
                         {"SLURM_STEP_NODELIST", "n[08-10,12]"}});
}

Variables pod() {
  return {{"PET_NNODES", "3"},
          {"PET_NPROC_PER_NODE", "4"},
          {"PET_NODE_RANK", "2"},
          {"PET_MASTER_ADDR", "job-node-0-0.job"},
          {"PET_MASTER_PORT", "4000"}};
}

std::vector<int64_t> place(const Variables& variables) {
  const Launch launch = detect_launch(variables);
  return {launch.rank, launch.size, launch.local_rank, launch.local_size};
}

std::vector<int64_t> node(std::optional<int64_t> nproc, const Variables& variables) {
  const auto found = detect_node(nproc, variables);
  return found ? std::vector{found->ranks, found->index, found->nodes} : std::vector<int64_t>();
}

void expect_refused(const Variables& variables, const std::string& message, std::optional<int64_t> nproc = {}) {
  EXPECT_THAT([&] { detect_node(nproc, variables); }, ThrowsMessage<InputError>(HasSubstr(message)));
}

TEST(Launch, IsOneProcessWithoutALauncher) {
  for (const Variables& variables : {Variables(), sbatch(), Variables{{"WORLD_SIZE", "1"}, {"RANK", ""}}}) {
    EXPECT_THAT(place(variables), ElementsAre(0, 1, 0, 1));
    EXPECT_EQ(detect_launch(variables).threads(), usable_cores());
  }
}

TEST(Launch, ReadsTorchrun) {
  EXPECT_THAT(place(torchrun()), ElementsAre(5, 8, 1, 4));
  const Rendezvous rendezvous = detect_launch(torchrun()).rendezvous;
  EXPECT_EQ(std::tie(rendezvous.host, rendezvous.port, rendezvous.served), std::tuple("head", 4000, false));
  EXPECT_TRUE(detect_launch(with(torchrun(), {{"TORCHELASTIC_USE_AGENT_STORE", "True"}})).rendezvous.served);
  EXPECT_NE(detect_launch(with(torchrun(), {{"TORCHELASTIC_RESTART_COUNT", "1"}})).rendezvous.job, rendezvous.job);
  EXPECT_EQ(detect_launch(torchrun()).threads(), std::max(usable_cores() / 4, 1));
}

TEST(Launch, InfersLocalRanksFromTheAddressWithoutLocalWorldSize) {
  const Variables bare = with(torchrun(), {{"LOCAL_RANK", ""}, {"LOCAL_WORLD_SIZE", ""}});
  EXPECT_THAT(place(bare), ElementsAre(5, 8, 0, 1));
  EXPECT_THAT(place(with(bare, {{"MASTER_ADDR", "localhost"}})), ElementsAre(5, 8, 5, 8));
}

TEST(Launch, ReadsMpirun) {
  EXPECT_THAT(place(mpirun()), ElementsAre(1, 2, 1, 2));
  const Rendezvous rendezvous = detect_launch(mpirun()).rendezvous;
  EXPECT_EQ(rendezvous.host, "127.0.0.1");
  EXPECT_NE(detect_launch(with(mpirun(), {{"PMIX_NAMESPACE", "job@2"}})).rendezvous.port, rendezvous.port);
  const Variables spread = with(mpirun(), {{"OMPI_COMM_WORLD_SIZE", "4"}});
  expect_refused(spread, "mpirun -x MASTER_ADDR");
  EXPECT_EQ(detect_launch(with(spread, {{"MASTER_ADDR", "head"}})).rendezvous.host, "head");
  EXPECT_THAT(place({{"PMI_RANK", "2"}, {"PMI_SIZE", "3"}, {"MPI_LOCALRANKID", "2"}, {"MPI_LOCALNRANKS", "3"}}),
              ElementsAre(2, 3, 2, 3));
}

TEST(Launch, ReadsSrun) {
  EXPECT_THAT(place(srun()), ElementsAre(5, 7, 1, 2));
  EXPECT_THAT(place(with(srun(), {{"SLURM_PROCID", "6"}, {"SLURM_NODEID", "3"}, {"SLURM_LOCALID", "0"}})),
              ElementsAre(6, 7, 0, 1));
  EXPECT_THAT(place(with(srun(), {{"WORLD_SIZE", "7"}})), ElementsAre(5, 7, 1, 2));
  EXPECT_NE(detect_launch(with(srun(), {{"SLURM_STEP_ID", "1"}})).rendezvous.port,
            detect_launch(srun()).rendezvous.port);
  const Rendezvous chosen = detect_launch(with(srun(), {{"MASTER_ADDR", "head"}, {"MASTER_PORT", "4000"}})).rendezvous;
  EXPECT_EQ(std::tie(chosen.host, chosen.port), std::tuple("head", 4000));
  EXPECT_EQ(detect_launch(with(srun(), {{"SLURM_CPUS_PER_TASK", "1"}})).threads(), 1);
  EXPECT_EQ(detect_launch(with(srun(), {{"SLURM_CPUS_ON_NODE", "4096"}})).threads(), usable_cores());
}

TEST(Launch, FindsTheFirstOfSlurmsHosts) {
  const Variables first_of{{"n[08-10,12]", "n08"}, {"gpu7", "gpu7"},          {"a1,b[2-3]", "a1"},
                           {"n[5,7],m1", "n5"},    {"n[1-2].ib,m1", "n1.ib"}, {"r[2-3]-n[007-009,12]", "r2-n007"}};
  for (const auto& [list, first] : first_of)
    EXPECT_EQ(detect_launch(with(srun(), {{"SLURM_STEP_NODELIST", list}})).rendezvous.host, first);
}

TEST(Launch, UsesTheInnermostLauncher) {
  EXPECT_THAT(place(with(srun(), mpirun())), ElementsAre(1, 2, 1, 2));
  EXPECT_THAT(place(with(with(srun(), mpirun()), torchrun())), ElementsAre(5, 8, 1, 4));
  EXPECT_THAT(place(with(srun(), {{"RANK", "0"}, {"WORLD_SIZE", "1"}})), ElementsAre(0, 1, 0, 1));
}

TEST(Launch, NamesWhatIsMissingOrContradictory) {
  for (const char* name : {"WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT", "LOCAL_RANK"})
    expect_refused(with(torchrun(), {{name, ""}}), fmt::format("RANK is 5, but {} isn't set", name));
  expect_refused(with(torchrun(), {{"RANK", ""}}), "WORLD_SIZE is 8, but RANK isn't set");
  expect_refused(with(torchrun(), {{"RANK", "8"}}), "RANK is 8, but must be below WORLD_SIZE");
  expect_refused(with(torchrun(), {{"MASTER_PORT", "tcp://head:4000"}}), "MASTER_PORT is 'tcp://head:4000'");
  expect_refused(with(torchrun(), {{"LOCAL_WORLD_SIZE", "9"}}), "LOCAL_WORLD_SIZE puts 9 ranks");
  expect_refused(torchrun(), "--nproc is 2, but a launcher has started 8", 2);
  expect_refused({}, "--nproc is 0", 0);
  expect_refused(with(srun(), {{"WORLD_SIZE", "4"}}), "7 ranks were started");
  expect_refused(with(srun(), {{"SLURM_NODEID", "4"}}), "no count for SLURM_NODEID 4");
  expect_refused(with(srun(), {{"SLURM_STEP_NODELIST", "n[1-"}}), "isn't a list of hosts");
  for (const char* name : {"PET_NODE_RANK", "PET_MASTER_ADDR"})
    expect_refused(with(pod(), {{name, ""}}), fmt::format("PET_NNODES is 3, but {} isn't set", name));
  expect_refused(with(pod(), {{"PET_NNODES", "1:4"}}), "PET_NNODES is '1:4'");
  expect_refused(with(pod(), {{"PET_NNODES", ""}}), "PET_NODE_RANK is 2, but must be below PET_NNODES");
}

TEST(Launch, AcceptsDamagedVariablesOnlyIfTheyStillMakeSense) {
  std::mt19937 random(1);
  const std::string letters = "0123456789-,[]()x n";
  for (int round = 0; round < 600; ++round) {
    Variables variables = std::vector{torchrun(), mpirun(), srun()}[round % 3];
    std::string& value = std::next(variables.begin(), random() % variables.size())->second;
    value.replace(random() % value.size(), random() % 2, random() % 3, letters[random() % letters.size()]);
    try {
      const Launch launch = detect_launch(variables);
      EXPECT_TRUE(0 <= launch.rank && launch.rank < launch.size && 0 <= launch.local_rank &&
                  launch.local_rank < launch.local_size && launch.local_size <= launch.size)
          << testing::PrintToString(variables);
    } catch (const InputError& error) {
      EXPECT_THAT(error.what(), testing::ContainsRegex("[A-Z_]{4,} (is|puts)"));
    }
  }
}

TEST(Node, ComesFromNproc) {
  EXPECT_THAT(node(3, {}), ElementsAre(3, 0, 1));
  EXPECT_THAT(node(3, sbatch()), ElementsAre(3, 0, 1));
  EXPECT_THAT(node(3, with(srun(), {{"SLURM_PROCID", "0"}, {"SLURM_STEP_NUM_TASKS", "1"}})), ElementsAre(3, 0, 1));
  EXPECT_THAT(node(1, {}), ElementsAre());
  EXPECT_THAT(node({}, {}), ElementsAre());
  EXPECT_THAT(node(4, torchrun()), ElementsAre());
}

TEST(Node, AutoIsARankForEachGpu) {
  const Variables automatic = with(pod(), {{"PET_NPROC_PER_NODE", "auto"}});
  EXPECT_EQ(detect_node({}, automatic, [] { return 8; })->ranks, 8);
  EXPECT_EQ(detect_node({}, automatic, [] { return 0; })->ranks, 1);
  EXPECT_EQ(detect_node(2, automatic, [] { return 8; })->ranks, 2);
  EXPECT_EQ(detect_node({}, pod(), [] { return 8; })->ranks, 4);
  EXPECT_FALSE(detect_node({}, {}, [] { return 8; }));
}

TEST(Node, ComesFromKubeflow) {
  EXPECT_THAT(node({}, pod()), ElementsAre(4, 2, 3));
  EXPECT_THAT(node(2, pod()), ElementsAre(2, 2, 3));
  EXPECT_THAT(node({}, with(pod(), {{"PET_NPROC_PER_NODE", "auto"}})), ElementsAre(1, 2, 3));
  EXPECT_THAT(node({}, with(pod(), {{"RANK", "2"}, {"WORLD_SIZE", "12"}})), ElementsAre(4, 2, 3));
  EXPECT_THAT(node({}, with(pod(), torchrun())), ElementsAre());
  EXPECT_THAT(node({}, {{"PET_NNODES", "1"}, {"PET_NPROC_PER_NODE", "auto"}, {"PET_NODE_RANK", "0"}}), ElementsAre());
  EXPECT_THAT(node({}, {{"PET_NNODES", "1"}, {"PET_NPROC_PER_NODE", "4"}}), ElementsAre(4, 0, 1));
  const Rendezvous rendezvous = detect_node({}, pod())->rendezvous;
  EXPECT_EQ(std::tie(rendezvous.host, rendezvous.port), std::tuple("job-node-0-0.job", 4000));
}

}  // namespace
}  // namespace graft::parallel
