// This header declares Tensor, the array that every communication call takes, convert(), and
// fold(), the reduction that the collectives perform. Tensors need no world, so any code may use
// them. They take no locks, so threads that share a tensor's storage must synchronise their writes
// to it.

#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <source_location>
#include <span>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

#include "rankwise/call_site.hpp"
#include "rankwise/device.hpp"
#include "rankwise/dtype.hpp"
#include "rankwise/errors.hpp"
#include "rankwise/shape.hpp"

namespace rankwise {

class Tensor;

namespace detail {
/// Returns a one-dimensional tensor that borrows `memory`, as Tensor::wrap() does, but checks
/// nothing. It is no part of the interface.
inline Tensor flat_view(void* memory, std::int64_t count, DType dtype, const Device& device);
/// Returns a tensor like `like` in other memory, and checks nothing. It is no part of the
/// interface.
inline Tensor placed_at(const Tensor& like, void* memory, const Device& device,
                        std::shared_ptr<void> owner = nullptr);
/// Returns Tensor::device() without copying it. It is no part of the interface.
inline const Device& device_of(const Tensor& tensor);
}  // namespace detail

/// A contiguous array on the host or on a GPU. Copies and views of a Tensor share its storage, so a
/// slice can be the output of a call. As with std::span, the elements of a const Tensor can still
/// be written. A bad argument throws a UsageError, and a failed allocation throws a BackendError.
///
/// Work within one GPU is queued on that GPU's current stream (see stream.hpp). A copy between two
/// devices starts after the work on the current streams of both, and has finished when it returns.
/// Errors and traces of a virtual GPU name such work, and each allocation, by its `site`.
class Tensor {
  using Here = std::source_location;

 public:
  /// The length of the longest name that named() accepts.
  static constexpr std::size_t kMaxNameBytes = 1024;

  /// Makes an empty host tensor, with the dtype Float32 and the shape [0].
  Tensor() = default;

  /// Returns a tensor of zeros in new storage, which is aligned to 64 bytes. On a GPU, the zeros
  /// have been written when it returns, so any stream may use them. Throws an OutOfMemoryError if
  /// the GPU has no room.
  static Tensor zeros(Shape shape, DType dtype = DType::Float32,
                      const Device& device = Device::cpu(), const CallSite& site = Here::current());

  /// Returns a new host tensor in which every element is `value`. Its dtype is dtype_of<T>().
  template <class T>
  static Tensor full(Shape shape, T value) {
    Tensor tensor = zeros(std::move(shape), dtype_of<T>());
    std::ranges::fill(tensor.values<T>(), value);
    return tensor;
  }

  /// Returns a new one-dimensional host tensor that holds a copy of `values`.
  template <class T>
  static Tensor from(const std::vector<T>& values) {
    Tensor tensor = zeros({values.size()}, dtype_of<T>());
    std::copy(values.begin(), values.end(), tensor.values<T>().begin());
    return tensor;
  }

  /// Returns a one-dimensional tensor that borrows `memory`, which is on `device` and must outlive
  /// every use of the tensor. The tensor is read-only if T is const.
  template <class T>
  static Tensor wrap(std::span<T> memory, const Device& device = Device::cpu()) {
    return wrap(memory.data(), {memory.size()}, dtype_of<T>(), device);
  }
  /// Does the same for a span of fixed length.
  template <class T, std::size_t N, std::enable_if_t<N != std::dynamic_extent, int> = 0>
  static Tensor wrap(std::span<T, N> memory, const Device& device = Device::cpu()) {
    return wrap(std::span<T>(memory), device);
  }

  /// Returns a tensor that borrows `memory` on `device`. The pointer must be aligned to the size of
  /// an element. The tensor and its views keep `owner` alive, so it can be used to free the memory.
  /// A virtual GPU takes the end of `owner` for that, and forgets the accesses to the memory.
  static Tensor wrap(void* memory, Shape shape, DType dtype, const Device& device,
                     std::shared_ptr<void> owner = nullptr);
  /// Does the same for a pointer to const, and returns a read-only tensor.
  template <class T, std::enable_if_t<std::is_const_v<T>, int> = 0>
  static Tensor wrap(T* memory, Shape shape, DType dtype, const Device& device,
                     std::shared_ptr<void> owner = nullptr) {
    Tensor tensor = wrap(const_cast<std::remove_const_t<T>*>(memory), std::move(shape), dtype,
                         device, std::move(owner));
    tensor.read_only_ = true;
    return tensor;
  }

  /// Returns the address of the first element, on device(). It is null on Device::meta(). On
  /// a GPU, real or virtual, only kernels may follow it.
  void* data() const { return data_; }

  /// Returns the elements, without copying them. The tensor must be on the host, or be declared by
  /// the kernel whose body is running on a virtual GPU. Throws a UsageError otherwise, if T does
  /// not match the dtype, or if the tensor is read-only and T is not const.
  template <class T>
  std::span<T> values(Here site = Here::current()) const {
    return {static_cast<T*>(host_data(dtype_of<T>(), !std::is_const_v<T>, site)),
            static_cast<std::size_t>(numel_)};
  }

  /// Returns a copy of the elements. T must match the dtype. On a GPU, it waits for the current
  /// stream. A virtual GPU without values gives zeros.
  template <class T>
  std::vector<T> to_vector(const CallSite& site = Here::current()) const {
    const Tensor host = device_.kind == Device::Kind::Meta ? *this : to(Device::cpu(), site);
    const auto elements = host.values<const T>();
    return {elements.begin(), elements.end()};
  }

  /// Returns the extents.
  const Shape& shape() const { return shape_; }
  /// Returns the number of elements, which is 1 for a scalar.
  std::int64_t numel() const { return numel_; }
  /// Returns the size of all elements in bytes. For a meta tensor, it is the size they would have.
  std::size_t bytes() const { return static_cast<std::size_t>(numel_) * size_of(dtype_); }
  /// Returns the type of the elements.
  DType dtype() const { return dtype_; }
  /// Returns the device that holds the elements.
  Device device() const { return device_; }
  /// Returns whether the tensor wraps const memory. No call can write to such a tensor.
  bool read_only() const { return read_only_; }
  /// Returns the name that named() gave the tensor, or an empty string.
  const std::string& name() const { return name_ ? *name_ : no_name(); }

  /// Returns a view with another shape, which must have the same number of elements.
  Tensor reshape(Shape shape) const;
  /// Returns a view of the rows [begin, end) along dimension 0.
  Tensor slice(std::int64_t begin, std::int64_t end) const;
  /// Returns one view for each row. The views do not have dimension 0.
  std::vector<Tensor> unbind() const;
  /// Returns a view that has a name. Errors and traces show the name. The members of a
  /// collective must agree on it, and so must a transfer's two ends if both have one. Views and
  /// copies of the result keep the name.
  Tensor named(std::string name) const;

  /// Returns the tensor converted to `dtype`. If the dtype is the same, the result shares this
  /// tensor's storage. A conversion to a float rounds to nearest even. A conversion from a float to
  /// an integer truncates toward zero and clamps, and turns NaN into 0. A conversion between
  /// integers wraps around.
  Tensor to(DType dtype, const CallSite& site = Here::current()) const;
  /// Returns a copy on `device`. If the tensor is already there, the result shares its storage.
  Tensor to(const Device& device, const CallSite& site = Here::current()) const;
  /// Returns a copy in new, writable storage on the same device. On a GPU, the copy is queued on
  /// the current stream, so another stream must wait for that one before it uses the result.
  Tensor clone(const CallSite& site = Here::current()) const;
  /// Overwrites the elements with those of `source`, which must have the same shape and dtype. The
  /// source may be on another device, and may overlap this tensor.
  void copy_from(const Tensor& source, const CallSite& site = Here::current()) const;

 private:
  friend Tensor detail::flat_view(void* memory, std::int64_t count, DType dtype,
                                  const Device& device);
  friend const Device& detail::device_of(const Tensor& tensor);
  friend Tensor detail::placed_at(const Tensor& like, void* memory, const Device& device,
                                  std::shared_ptr<void> owner);

  Tensor(void* memory, std::int64_t count, DType dtype, const Device& device)
      : data_(memory), shape_(count), numel_(count), dtype_(dtype), device_(device) {}
  void* host_data(DType as, bool writable, Here site) const;
  static const std::string& no_name();

  std::shared_ptr<void> owner_;
  void* data_ = nullptr;
  Shape shape_{0};
  std::int64_t numel_ = 0;
  DType dtype_ = DType::Float32;
  Device device_;
  bool read_only_ = false;
  std::shared_ptr<const std::string> name_;  // Copies share it, so that they do not allocate.
};

inline Tensor detail::flat_view(void* memory, std::int64_t count, DType dtype,
                                const Device& device) {
  return {memory, count, dtype, device};
}

inline const Device& detail::device_of(const Tensor& tensor) { return tensor.device_; }

inline Tensor detail::placed_at(const Tensor& like, void* memory, const Device& device,
                                std::shared_ptr<void> owner) {
  Tensor tensor(memory, like.numel_, like.dtype_, device);
  tensor.owner_ = std::move(owner);
  tensor.shape_ = like.shape_;
  tensor.name_ = like.name_;
  return tensor;
}

/// Describes a tensor without its elements, for example as `float32[2, 3] "loss"`.
std::string to_string(const Tensor& tensor);

/// Converts the elements of `in` as Tensor::to(DType) does, and writes them to `out`, which has its
/// own dtype. It allocates nothing. On a GPU, it is queued on the current stream.
///
/// Both tensors must have the same shape and device. They may be exactly the same memory, but must
/// not overlap otherwise. Throws a UsageError if these rules are broken, or if `out` is read-only.
/// On the simulator, it throws a RaceError if one of the rank's calls in flight writes `in`, or
/// uses `out`.
void convert(const Tensor& in, const Tensor& out, CallSite site = std::source_location::current());

/// Reduces `inputs` elementwise into `out`, without communicating. This is the reduction that the
/// collectives perform over their members, so your own algorithms can use it to get the same bits.
/// (On NCCL, floating-point sums, averages and products match it only with Config::Nccl::exact.)
///
/// The inputs are combined in a fixed tree. The result for the inputs [a, b) is
/// `fold[a, a+p) op fold[a+p, b)`, where p is the largest power of two below b - a. Float16 and
/// BFloat16 accumulate in float32, and are rounded once.
///
/// There must be at least one input, and all tensors must have the same shape, dtype and device.
/// `out` may be one of the inputs, but must not overlap any of them otherwise. Throws a UsageError
/// if these rules are broken, or if the dtype does not support `op`. On the simulator, it throws a
/// RaceError if one of the rank's calls in flight writes an input, or uses `out`.
void fold(std::span<const Tensor> inputs, const Tensor& out, ReduceOp op,
          CallSite site = std::source_location::current());

}  // namespace rankwise
