// Implements the functions with which a Rank passes its waits, its spans and its virtual GPU's work
// to its Tracer.

#include <fmt/format.h>

#include "rankwise/detail/group/rank.hpp"

namespace rankwise::detail {

[[gnu::noinline]] void Rank::trace_wait(const Pending& pending, std::chrono::nanoseconds start) {
  const std::chrono::nanoseconds end = primitive_->now();
  tracer_->record_wait(*pending.request, start, end);
  tracer_->record_end(*pending.request, end, /*runs_on=*/pending.end.has_value());
  trace_gpu_events();
  check_tracer_error();
}

void Rank::trace_gpu_events() {
  if (simulator_ == nullptr || forked()) return;
  const auto guard = RankLock::Guard::when_free(lock_);
  if (!tracer_) return;
  for (const GpuEvent& event : simulator_->take_gpu_events()) tracer_->record_gpu_event(event);
  tracer_->record_ended_calls(primitive_->now());
  check_tracer_error();
}

void Rank::begin_span(SpanName name) {
  if (forked() || !is_virtual(placement_.device)) return;
  const auto guard = RankLock::Guard::when_free(lock_);
  if (tracer_) simulator_->begin_span(std::move(name));
}

void Rank::end_span(const SpanName& name, std::chrono::nanoseconds start) {
  if (forked()) return;
  const auto guard = RankLock::Guard::when_free(lock_);
  if (!tracer_) return;
  if (is_virtual(placement_.device)) simulator_->end_span(name);
  tracer_->record_interval(TraceEvent::Kind::Span, *name, start, primitive_->now());
  check_tracer_error();
}

void Rank::end_sync(TraceEvent event) {
  if (!tracer_) return;
  const auto guard = RankLock::Guard::when_free(lock_);
  tracer_->record_gradient_sync(std::move(event));
  check_tracer_error();
}

void Rank::check_tracer_error() {
  try {
    if (const std::exception_ptr error = tracer_->take_error()) std::rethrow_exception(error);
  } catch (const std::exception& error) {
    abort_world(fmt::format("its on_event threw: {}", error.what()));
  } catch (...) {
    abort_world("its on_event threw something that is not a std::exception");
  }
}

}  // namespace rankwise::detail
