// What needs no server or process. test_jobs_*.py has the rest.
#include <gmock/gmock.h>

#include <random>

#include "jobs/command.h"
#include "jobs/kubernetes/config.h"
#include "jobs/resources.h"
#include "support/files.h"

namespace graft::jobs {
namespace {

using graft::testing::refused_with;

std::string random_text(std::mt19937& random, const Words& pieces) {
  std::string text;
  for (size_t count = random() % 7; count > 0; --count) text += pieces[random() % pieces.size()];
  return text;
}

TEST(Variables, ExpandAsInKubernetes) {
  EXPECT_EQ(expanded_as_kubernetes("$(A) $$(A) $$$(A) $(B) $A $$ $(A $", {{"A", "$(A)x"}}),
            "$(A)x $(A) $$(A)x $(B) $A $ $(A $");
}

TEST(Variables, EscapedTextComesBackWhole) {
  std::mt19937 random(1);
  for (int i = 0; i < 5000; ++i) {
    const std::string text = random_text(random, {"$", "(", ")", "A", "$(A)", "$$"});
    ASSERT_EQ(expanded_as_kubernetes(escaped_for_kubernetes(text), {{"A", "value"}}), text);
  }
}

TEST(Yaml, TextStaysText) {
  std::mt19937 random(2);
  const Words pieces = {"a", "1", "true", "null", "~", ": ", "- ", "#", "\n", "\"", "\\", "é", "😀", "\x7f", " ", "*"};
  for (int i = 0; i < 1000; ++i) {
    Json document;
    document[random_text(random, pieces)] = {random_text(random, pieces), 7, true, nullptr, Json::object()};
    ASSERT_EQ(parse_documents(as_yaml(document), "text").at(0), document) << as_yaml(document);
  }
}

TEST(Yaml, EndlessAliasesAndBrokenFilesAreRefused) {
  EXPECT_THAT([] { parse_documents("a: &a [*a]", "config"); }, refused_with("config:1: not valid YAML"));
  for (const std::string use : {"*a, ", "{*a : 1}, "}) {
    std::string repeats = "a: &a " + std::string(1 << 16, 'x') + "\nb: [";
    for (int i = 0; i < 1000; ++i) repeats += use;
    EXPECT_THAT([&] { parse_documents(repeats + "]", "config"); }, refused_with("too large"));
  }
  EXPECT_THAT([] { parse_documents("a: b\nc: [", "config"); }, refused_with("not valid YAML"));
}

TEST(Resources, CountsRoundUp) {
  for (const auto& [amount, count] :
       {std::pair{"2", 2}, {"2000m", 2}, {"2001m", 3}, {".5", 1}, {"1e1", 10}, {"1k", 1000}})
    EXPECT_EQ(cpus_in(resource_requirements({{"cpu", amount}})), count) << amount;
  for (const char* amount : {"", "-1", "1K", "1e1k", "1 ", "1mi", "nan", "two"})
    EXPECT_THAT([&] { resource_requirements({{"cpu", amount}}); }, refused_with("a quantity")) << amount;
  EXPECT_EQ(gpus_in(resource_requirements({{"amd.com/gpu", "2"}})), 2);
  EXPECT_EQ(gpus_in(resource_requirements({{"mig-1g.5gb", "2"}})), 0);
}

class Clusters : public ::testing::Test {
 protected:
  graft::testing::TemporaryFolder home;
  ClusterChoice choice{.service_account = home.path() / "account"};
  Variables variables = {{"HOME", home.path()}};
};

TEST_F(Clusters, APodUsesItsServiceAccountUnlessThereIsAKubeconfig) {
  variables.insert({{"KUBERNETES_SERVICE_HOST", "::1"}, {"KUBERNETES_SERVICE_PORT", "6443"}});
  EXPECT_FALSE(find_cluster(choice, variables));
  const std::string token = home.write("account/token", "t");
  home.write("account/ca.crt", "authority");
  home.write("account/namespace", "team\n");
  const Cluster pod = find_cluster(choice, variables).value();
  EXPECT_THAT((Words{pod.server, pod.authority, pod.name_space, pod.token_file}),
              ::testing::ElementsAre("https://[::1]:6443", "authority", "team", token));

  home.write(".kube/config", R"({current-context: a, contexts: [{name: a, context: {cluster: b}}],
                            clusters: [{name: b, cluster: {server: "https://127.0.0.1:1/"}}]})");
  EXPECT_EQ(find_cluster(choice, variables)->server, "https://127.0.0.1:1");
  EXPECT_EQ(find_cluster(choice, variables)->name_space, "default");
}

TEST_F(Clusters, Base64MayBeWrappedOrUnpadded) {
  const auto authority_from = [&](std::string_view encoded) {
    choice.config_file = home.write("config", fmt::format(R"(
current-context: x
contexts: [{{name: x, context: {{cluster: c}}}}]
clusters: [{{name: c, cluster: {{server: "https://127.0.0.1:1", certificate-authority-data: {:?}}}}}])",
                                                          encoded));
    return find_cluster(choice, variables).value().authority;
  };
  for (const char* encoded : {"QUJDRA==", "QUJ\r\n DRA==\n", "QUJDRA"}) EXPECT_EQ(authority_from(encoded), "ABCD");
  EXPECT_THAT([&] { authority_from("QUJD-RA=="); }, refused_with("certificate-authority-data is not base64"));
}

TEST_F(Clusters, TheFirstKubeconfigWinsAndPathsAreItsOwn) {
  const std::string first =
      home.write("a/config", "{current-context: x, users: [{name: u, user: {tokenFile: token}}]}");
  const std::string second = home.write("b/config", R"(
current-context: y
contexts: [{name: x, context: {cluster: c, user: u, namespace: 123}}, {name: y, context: {cluster: c, user: old}}]
clusters: [{name: c, cluster: {server: "https://127.0.0.1:1", certificate-authority: ca}}]
users: [{name: u, user: {token: loses}}, {name: old, user: {auth-provider: {name: gcp}}}])");
  home.write("b/ca", "authority");
  variables["KUBECONFIG"] = fmt::format("{0}.absent::{0}:{1}", first, second);
  const Cluster cluster = find_cluster(choice, variables).value();
  EXPECT_THAT((Words{cluster.name_space, cluster.authority, cluster.credentials.token, cluster.token_file}),
              ::testing::ElementsAre("123", "authority", "", (home.path() / "a/token").string()));

  choice.context = "y";
  EXPECT_THAT([&] { find_cluster(choice, variables); }, refused_with("`auth-provider` isn't supported"));
  choice.context = "z";
  EXPECT_THAT([&] { find_cluster(choice, variables); }, refused_with("it has [x, y]"));
}

}  // namespace
}  // namespace graft::jobs
