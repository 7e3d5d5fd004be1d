// This file emulates kernel launches for the CUDA double. It checks a job's device addresses,
// translates them to host addresses, and runs Rankwise's own kernel code once for each GPU thread.
// Every kernel must be listed in emulate().

#include "machine.hpp"
#include "rankwise/detail/order_keys.hpp"
#include "rankwise/detail/squares.hpp"
#include "tensor/src/kernels/convert_job.hpp"
#include "tensor/src/kernels/float_mode.hpp"
#include "tensor/src/kernels/fold_job.hpp"
#include "tensor/src/kernels/order_key_job.hpp"
#include "tensor/src/kernels/squares_job.hpp"
#include "train/src/expert_parallel/row_jobs.hpp"
#include "train/src/optimizers/master_job.hpp"
#include "train/src/optimizers/step_jobs.hpp"
#include "train/src/optimizers/updates.hpp"
#include "train/src/step/count_jobs.hpp"
#include "train/src/tensor_parallel/strided_copy.hpp"
#include "train/src/util/elementwise.hpp"
#include "train/src/util/nonzero.hpp"

namespace rankwise::test::gpus {
namespace {

/// Translates a pointer to `count` values, unless it is null.
template <class T>
void translate_pointer(T*& pointer, int gpu, std::size_t count = 1) {
  if (pointer != nullptr)
    pointer = reinterpret_cast<T*>(Machine::get().at(gpu, pointer, count * sizeof(T)));
}

void translate(detail::ConvertJob& job, int gpu) {
  job.in = Machine::get().at(gpu, job.in, job.elements * size_of(job.from));
  job.out = Machine::get().at(gpu, job.out, job.elements * size_of(job.to));
}

template <int kDepth, int kMaxRuns>
void translate(detail::FoldJob<kDepth, kMaxRuns>& job, int gpu) {
  const std::size_t bytes = job.elements * size_of(job.dtype);
  for (detail::FoldRun& run : std::span(job.runs).first(job.run_count)) {
    for (std::int64_t k = 0; k < run.inputs; ++k) {
      // NOLINTNEXTLINE(performance-no-int-to-ptr)
      Machine::get().at(gpu, reinterpret_cast<void*>(run.first + k * run.distance), bytes);
    }
    // With use_host_memory(), one input of a run may have a device address and the other not.
    run.distance =
        Machine::host_address(run.first + run.distance) - Machine::host_address(run.first);
    run.first = Machine::host_address(run.first);
  }
  job.out = Machine::get().at(gpu, job.out, bytes);
}

void translate(detail::OrderKeyJob& job, int gpu) {
  const std::size_t floats = job.elements * size_of(job.floats);
  const std::size_t keys = job.elements * size_of(detail::order_key_dtype(job.floats));
  job.in = Machine::get().at(gpu, job.in, job.to_keys ? floats : keys);
  job.out = Machine::get().at(gpu, job.out, job.to_keys ? keys : floats);
}

void translate_list(detail::NormPass& job, int gpu) {
  for (auto& [item, end] : std::span(job.list.entries).first(job.list.size))
    item.values = Machine::get().at(gpu, item.values, item.elements * size_of(job.dtype));
}

void translate(detail::LargestJob& job, int gpu) {
  translate_list(job, gpu);
  translate_pointer(job.largest, gpu);
}

void translate(detail::SquaresJob& job, int gpu) {
  translate_list(job, gpu);
  translate_pointer(job.largest, gpu);
  translate_pointer(job.squares, gpu, detail::kSquaresWords);
}

void translate(detail::RootJob& job, int gpu) {
  translate_pointer(job.largest, gpu);
  translate_pointer(job.watched, gpu);
  translate_pointer(job.squares, gpu, detail::kSquaresWords);
  translate_pointer(job.root, gpu);
}

template <class Function, std::size_t kArrays>
void translate(train::ElementwiseJob<Function, kArrays>& job, int gpu) {
  for (auto& [item, end] : std::span(job.list.entries).first(job.list.size)) {
    for (void*& array : item.arrays)
      array = Machine::get().at(gpu, array, item.elements * size_of(job.dtype));
    translate_pointer(item.stored, gpu);
  }
}

template <class Update, std::size_t kKept>
void translate(train::MasterJob<Update, kKept>& job, int gpu) {
  for (auto& [item, end] : std::span(job.list.entries).first(job.list.size)) {
    const std::size_t narrow = item.elements * size_of(job.dtype);
    for (float*& array : item.floats) translate_pointer(array, gpu, item.elements);
    item.gradient =
        Machine::get().at(gpu, item.gradient, item.factor != nullptr ? narrow : 2 * narrow);
    item.working = Machine::get().at(gpu, item.working, narrow);
    translate_pointer(item.update, gpu);
    translate_pointer(item.factor, gpu);
  }
}

template <class Rule>
void translate(train::BeginStepJob<Rule>& job, int gpu) {
  if constexpr (std::is_same_v<Rule, train::AdamWRule>) {
    for (detail::BiasCorrection* correction : {&job.rule.first, &job.rule.second}) {
      require(correction->table != nullptr, "a kernel takes its powers from a table");
      translate_pointer(correction->table, gpu, correction->size);
    }
  }
  translate_pointer(job.later_rate, gpu);
  translate_pointer(job.failed, gpu);
  translate_pointer(job.condition, gpu);
  std::int64_t rows = 0;
  for (auto& [index, uses] : std::span(job.items).first(job.count)) {
    rows = std::max(rows, index + 1);
    translate_pointer(uses, gpu);
  }
  translate_pointer(job.steps, gpu, rows);
  translate_pointer(job.updates, gpu, rows);
  translate_pointer(job.next_factors, gpu, rows);
  translate_pointer(job.factors, gpu, rows);
}

void translate(train::SetRateJob& job, int gpu) { translate_pointer(job.stored, gpu); }

void translate(train::AdmitJob& job, int gpu) { translate_pointer(job.values, gpu); }

void translate(train::StridedCopyJob& job, int gpu) {
  const auto bytes = [&](std::int64_t pitch) {
    return ((job.count / job.width - 1) * pitch + job.width) * job.element_bytes;
  };
  job.in = Machine::get().at(gpu, job.in, bytes(job.in_pitch));
  job.out = Machine::get().at(gpu, job.out, bytes(job.out_pitch));
}

void translate(train::GatherRowsJob& job, int gpu) {
  if (job.in_rows > 0) translate_pointer(job.in, gpu, job.in_rows * job.row_bytes);
  translate_pointer(job.out, gpu, job.out_rows * job.row_bytes);
  translate_pointer(job.indices, gpu, job.out_rows);
}

void translate(train::SumRowsJob& job, int gpu) {
  const std::size_t row_bytes = job.width * size_of(job.dtype);
  if (job.in_rows > 0) job.in = Machine::get().at(gpu, job.in, job.in_rows * row_bytes);
  job.out = Machine::get().at(gpu, job.out, job.out_rows * row_bytes);
  if (job.terms > 0) translate_pointer(job.indices, gpu, job.out_rows * job.terms);
}

void translate(train::FindNonzeroJob& job, int gpu) {
  job.words = reinterpret_cast<const std::uint16_t*>(
      Machine::get().at(gpu, job.words, job.count * sizeof(*job.words)));
  job.found = reinterpret_cast<std::uint8_t*>(Machine::get().at(gpu, job.found, 1));
}

std::int64_t* counts_at(int gpu, const std::int64_t* counts, std::int64_t count) {
  return reinterpret_cast<std::int64_t*>(Machine::get().at(gpu, counts, count * sizeof(*counts)));
}

void translate(train::CountBatchJob& job, int gpu) {
  job.counts = counts_at(gpu, job.counts, job.begin + job.count);
  if (job.stored_samples != nullptr) job.stored_samples = counts_at(gpu, job.stored_samples, 1);
  translate_pointer(job.invalid, gpu);
}

void translate(train::ClearUsesJob& job, int gpu) {
  job.counts = counts_at(gpu, job.counts, 1 + job.count);
}

template <class Job, class... Others>
std::function<void()> find_job(const void* kernel, const void* job, int gpu, std::int64_t threads) {
  if (kernel == detail::kernel_of<Job>()) {
    static_assert(sizeof(Job) <= 4096 && std::is_trivially_copyable_v<Job>);
    return [copy = *static_cast<const Job*>(job), gpu, threads]() mutable {
      translate(copy, gpu);
      const detail::DefaultFloatMode mode;
      for (std::int64_t thread = threads - 1; thread >= 0; --thread) copy.run(thread, threads);
    };
  }
  if constexpr (sizeof...(Others) > 0) return find_job<Others...>(kernel, job, gpu, threads);
  require(false, "the double knows each kernel");
  return nullptr;
}

}  // namespace

std::function<void()> emulate(const void* kernel, const void* job, int gpu, std::int64_t threads) {
  using train::ElementwiseJob;
  // A job must work with any number of threads. With few, even small tests make each thread loop.
  threads = std::min<std::int64_t>(threads, 37);
  return find_job<detail::ConvertJob, detail::ShortFoldJob, detail::LongFoldJob,
                  detail::OrderKeyJob, detail::LargestJob, detail::SquaresJob, detail::RootJob,
                  ElementwiseJob<train::SgdUpdate, 2>, ElementwiseJob<train::SgdUpdate, 3>,
                  ElementwiseJob<train::AdamWUpdate, 4>, ElementwiseJob<train::MinusZero, 1>,
                  ElementwiseJob<train::Mean, 1>, ElementwiseJob<train::MeanOf, 2>,
                  ElementwiseJob<train::Scale, 1>, ElementwiseJob<train::Fill, 1>,
                  train::MasterJob<train::SgdUpdate, 0>, train::MasterJob<train::SgdUpdate, 1>,
                  train::MasterJob<train::AdamWUpdate, 2>, train::BeginStepJob<train::SgdRule>,
                  train::BeginStepJob<train::AdamWRule>, train::SetRateJob, train::AdmitJob,
                  train::StridedCopyJob, train::FindNonzeroJob, train::CountBatchJob,
                  train::ClearUsesJob, train::GatherRowsJob, train::SumRowsJob>(kernel, job, gpu,
                                                                                threads);
}

}  // namespace rankwise::test::gpus
