#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <iosfwd>
#include <memory>
#include <span>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

#include "rankwise/dtype.hpp"
#include "rankwise/errors.hpp"
#include "rankwise/shape.hpp"

namespace rankwise {

/// Where a tensor's elements live.
struct Device {
  enum class Kind { Cpu, Cuda, Meta };

  Kind kind = Kind::Cpu;
  int index = 0;  ///< Of a GPU, as CUDA counts them in this process.

  /// The host's memory.
  static Device cpu() { return {Kind::Cpu, 0}; }
  /// That GPU's.
  static Device cuda(int index) { return {Kind::Cuda, index}; }
  /// A shape without data, for timing runs on the simulator.
  static Device meta() { return {Kind::Meta, 0}; }

  bool operator==(const Device&) const = default;
};

/// "cpu", "cuda:1" or "meta"
std::string to_string(Device device);
std::ostream& operator<<(std::ostream& stream, Device device);

/// A contiguous array. Copies and views share storage, so a slice can be an output; like a span, a
/// const Tensor can be written through. A bad argument throws a UsageError.
///
/// Work within one GPU is queued on its current stream (see stream.hpp). A copy between two devices
/// follows the work on the current streams of both, and is done on return. So are zeros.
class Tensor {
 public:
  /// The longest name that named() takes.
  static constexpr std::size_t kMaxNameBytes = 1024;

  /// No elements: float32[0].
  Tensor() = default;

  /// New storage, aligned to 64 bytes.
  static Tensor zeros(Shape shape, DType dtype = DType::Float32, Device device = Device::cpu());

  /// On the host, with the dtype of `value` in every element.
  template <class T>
  static Tensor full(Shape shape, T value) {
    Tensor tensor = zeros(std::move(shape), dtype_of<T>());
    std::ranges::fill(tensor.values<T>(), value);
    return tensor;
  }

  /// A 1-D copy of `values`.
  template <class T>
  static Tensor from(const std::vector<T>& values) {
    Tensor tensor = zeros({values.size()}, dtype_of<T>());
    std::copy(values.begin(), values.end(), tensor.values<T>().begin());
    return tensor;
  }

  /// Borrows `memory` as a 1-D tensor, which is read-only if `T` is const.
  template <class T>
  static Tensor wrap(std::span<T> memory) {
    Tensor tensor = wrap(const_cast<std::remove_const_t<T>*>(memory.data()), {memory.size()},
                         dtype_of<T>(), Device::cpu());
    tensor.read_only_ = std::is_const_v<T>;
    return tensor;
  }
  template <class T, std::size_t N, std::enable_if_t<N != std::dynamic_extent, int> = 0>
  static Tensor wrap(std::span<T, N> memory) {
    return wrap(std::span<T>(memory));
  }

  /// Borrows `memory`, which is aligned to its elements. The tensor and its views hold `owner`.
  static Tensor wrap(void* memory, Shape shape, DType dtype, Device device,
                     std::shared_ptr<void> owner = nullptr);

  /// The first element, on device(). Null for a meta tensor.
  void* data() const { return data_; }

  /// The elements of a host tensor. `T` matches the dtype, and is const for a read-only tensor.
  template <class T>
  std::span<T> values() const {
    return {static_cast<T*>(host_data(dtype_of<T>(), !std::is_const_v<T>)),
            static_cast<std::size_t>(numel_)};
  }

  /// A copy of the elements, from the host or a GPU.
  template <class T>
  std::vector<T> to_vector() const {
    const Tensor host = device_.kind == Device::Kind::Cuda ? to(Device::cpu()) : *this;
    const auto elements = host.values<const T>();
    return {elements.begin(), elements.end()};
  }

  const Shape& shape() const { return shape_; }
  /// The number of elements: 1 for a scalar.
  std::int64_t numel() const { return numel_; }
  /// Of all elements; for a meta tensor, what they would take.
  std::size_t bytes() const { return static_cast<std::size_t>(numel_) * size_of(dtype_); }
  DType dtype() const { return dtype_; }
  Device device() const { return device_; }
  /// Whether it wraps const memory, which no call may write.
  bool read_only() const { return read_only_; }
  /// What named() gave it, or nothing.
  const std::string& name() const { return name_; }

  /// A view with as many elements in another shape.
  Tensor reshape(Shape shape) const;
  /// A view of rows [begin, end), along dimension 0.
  Tensor slice(std::int64_t begin, std::int64_t end) const;
  /// One view for each row.
  std::vector<Tensor> unbind() const;
  /// A view whose name shows in errors, and which collectives compare. Its own views keep the name.
  Tensor named(std::string name) const;

  /// Shares storage when the dtype stays. Floats round to nearest even; from a float to an integer
  /// the value is cut toward zero and clamped, and NaN gives 0; between integers it wraps.
  Tensor to(DType dtype) const;
  /// Shares storage when the device stays.
  Tensor to(Device device) const;
  /// A copy in new, writable storage on the same device.
  Tensor clone() const;
  /// Overwrites the elements from a tensor of the same shape and dtype, which may overlap this one.
  void copy_from(const Tensor& source) const;

 private:
  void* host_data(DType as, bool writable) const;

  std::shared_ptr<void> owner_;
  void* data_ = nullptr;
  Shape shape_{0};
  std::int64_t numel_ = 0;
  DType dtype_ = DType::Float32;
  Device device_;
  bool read_only_ = false;
  std::string name_;
};

/// What a tensor is, without its elements: `float32[2, 3] "loss"`.
std::string to_string(const Tensor& tensor);

/// The reduction that every collective performs, for users' own algorithms. Over inputs [a, b) the
/// result is `fold[a, a+p) op fold[a+p, b)`, with p the largest power of two below b - a. All
/// tensors have one shape and dtype. `out` may be one of the inputs, and overlaps none otherwise.
void fold(std::span<const Tensor> inputs, const Tensor& out, ReduceOp op);

}  // namespace rankwise
