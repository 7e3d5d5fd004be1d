// Tests the books of `rankwise run --elastic`, without processes.

#include "run/elastic_job.hpp"

#include <doctest/doctest.h>

#include "rankwise/preemption.hpp"

namespace rankwise::cli {
namespace {

using Replacements = std::vector<ElasticJob::Replacement>;

TEST_CASE("a lost process is replaced once a generation goes on without it") {
  ElasticJob job(3, 2);
  job.read("members 0 1 2\n");
  job.exited(1, 137);
  CHECK(job.next_actions().start.empty());
  job.read("died 1\nmembers 0");
  CHECK(job.next_actions().start.empty());
  job.read(" 2\n");
  CHECK(job.next_actions().start == Replacements{{3, 1, 1}});
  CHECK(job.next_actions().start.empty());

  job.exited(3, 137);  // It had not joined yet.
  CHECK(job.next_actions().start == Replacements{{4, 1, 2}});
  job.read("members 0 2 4\n");
  job.exited(0, 137);
  job.read("members 2 4\n");
  CHECK(job.next_actions().start.empty());
  CHECK_FALSE(job.over());

  job.read("ended 2\n");
  CHECK(job.over());
  CHECK(job.is_finishing(2));
  CHECK_FALSE(job.is_finishing(4));
  job.read("ended 4\n");
  job.exited(2, 0);
  SUBCASE("the survivors finish") {
    job.exited(4, 0);
    CHECK(job.status() == 0);
  }
  SUBCASE("a survivor fails afterwards") {
    job.exited(4, 9);
    CHECK(job.status() == 9);
  }
}

TEST_CASE("a dropped process is killed only if it will be replaced") {
  ElasticJob job(5, 1);
  job.read("members 0 1 2 3 4\nmembers 2 3 4\n");
  CHECK(job.next_actions().kill == std::vector{0});
  CHECK(job.next_actions().kill.empty());
  job.exited(0, std::nullopt);
  const ElasticJob::Actions actions = job.next_actions();
  CHECK(actions.start == Replacements{{5, 0, 1}});
  CHECK(actions.kill.empty());

  // What the other one writes when it wakes, and how it ends, is not the job's.
  job.read("members 0 1 2 3 4\nended 1\n");
  CHECK_FALSE(job.is_finishing(1));
  job.exited(1, 1);
  CHECK_FALSE(job.over());
  job.read("ended 2\nended 3\nended 4\n");
  for (const int process : {2, 3, 4, 5}) job.exited(process, 0);
  CHECK(job.status() == 0);
}

TEST_CASE("an initial process that misses the first generation may still join") {
  ElasticJob job(3, 1);
  job.read("members 0 1\nmembers 0 1\n");
  CHECK(job.next_actions().kill.empty());
  SUBCASE("it joins") {
    job.read("members 0 1 2\nmembers 0 1\n");
    CHECK(job.next_actions().kill == std::vector{2});
  }
  SUBCASE("it does not keep the job alive") {
    job.exited(1, 137);
    job.exited(0, 139);
    CHECK(job.over());
    CHECK(job.next_actions().start.empty());
    CHECK(job.status() == 137);
  }
}

TEST_CASE("the status of an elastic job is that of the loss that ended it") {
  ElasticJob job(4, 0);
  job.read("members 0 1 2 3\n");
  job.exited(3, 139);
  job.read("members 0 1 2\nended 0\nended 2\n");
  for (const int status : {0, 1, kPreemptedStatus}) {
    ElasticJob ending = job;
    ending.exited(0, status);
    ending.exited(1, 137);
    ending.exited(2, status);
    CHECK(ending.status() == (status == 1 ? 137 : status));
  }
}

TEST_CASE("a loss after the world has closed fails the job only if it is that of rank 0") {
  const auto status_without = [](int lost, std::optional<int> status, std::string_view members) {
    ElasticJob job(2, 0);
    job.read(members);
    job.read("ended " + std::to_string(1 - lost) + "\n");
    job.exited(lost, status);
    job.exited(1 - lost, 0);
    return job.status();
  };
  CHECK(status_without(1, 139, "members 1 0\n") == 139);
  CHECK(status_without(1, std::nullopt, "members 1 0\n") == 137);
  CHECK(status_without(0, 139, "members 1 0\n") == 0);
  CHECK(status_without(1, 139, "members -1 1 0\n") == 0);
}

TEST_CASE("a program's second elastic job gets replacements too") {
  ElasticJob job(2, 1);
  job.read("members 0 1\nended 0\nended 1\nmembers 0 1\n");
  CHECK_FALSE(job.over());
  job.exited(1, 137);
  job.read("members 0\n");
  CHECK(job.next_actions().start == Replacements{{2, 1, 1}});
}

TEST_CASE("a world of fixed size ends at its first loss") {
  ElasticJob job(3, 1);
  job.exited(1, 7);
  CHECK_FALSE(job.over());
  job.read("fixed 0\n");
  CHECK(job.over());
  CHECK(job.next_actions().start.empty());
  job.exited(0, 0);
  job.exited(2, std::nullopt);
  CHECK(job.status() == 7);
}

TEST_CASE("an elastic job ignores the lines that it does not understand") {
  ElasticJob job(2, 1);
  job.read("fixed 0\nmembers 0 1 -1\n\nended\nended 2\nended x\nmembers\nhello 1\n");
  job.exited(1, 137);
  CHECK_FALSE(job.over());
}

}  // namespace
}  // namespace rankwise::cli
