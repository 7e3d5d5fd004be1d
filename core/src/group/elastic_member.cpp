// Implements ElasticMember, which turns the end of a world into a report.

#include "rankwise/detail/group/elastic_member.hpp"

#include "rankwise/detail/group/rank.hpp"
#include "rankwise/detail/membership/generation.hpp"

namespace rankwise::detail {
namespace {

Report report_of(const std::exception_ptr& cause, const View& view) {
  try {
    if (cause) std::rethrow_exception(cause);
    return {.kind = Report::Kind::Finished};
  } catch (const MembershipChange& change) {
    Report report{.kind = Report::Kind::Change, .error = change.what()};
    for (const int rank : change.ranks()) {
      if (rank < std::ssize(view.members)) report.blamed.push_back(view.members[rank].id);
    }
    return report;
  } catch (const std::exception& error) {
    return {.kind = Report::Kind::Failed, .error = error.what()};
  } catch (...) {
    return {.kind = Report::Kind::Failed,
            .error = "it threw something that is not a std::exception"};
  }
}

}  // namespace

void ElasticMember::enter(View view) {
  view_ = std::move(view);
  commits_ = 0;
  decision_.reset();
}

const Decision& ElasticMember::leave(const std::exception_ptr& cause, std::string preemption) {
  if (!decision_) {
    Report report = report_of(cause, view_);
    report.commits = commits_;
    report.preemption = std::move(preemption);
    decision_ = client_.decide(report);
  }
  return *decision_;
}

ElasticMember* elastic_member_of(const ProcessGroup& group) {
  return Rank::of(group).helper_state().elastic_member;
}

}  // namespace rankwise::detail
