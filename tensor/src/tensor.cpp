// Implements Tensor's views, and checks the arguments of its allocations and copies, which the
// device's Driver carries out. Conversions between dtypes are in kernels/convert.cpp.

#include "rankwise/tensor.hpp"

#include <fmt/format.h>

#include "rankwise/detail/driver.hpp"
#include "rankwise/detail/never_destroyed.hpp"
#include "rankwise/detail/tensor_support.hpp"
#include "rankwise/detail/text.hpp"

namespace rankwise {
namespace {

/// Returns the number of elements, and throws if the size in bytes does not fit in 63
/// bits. The non-zero extents of an empty tensor must fit too, so that no stride or row
/// size can overflow later.
std::int64_t count_elements(const Shape& shape, DType dtype) {
  if (shape.size() > Shape::kMaxDimensions) {
    throw UsageError(fmt::format("a tensor has at most {} dimensions, not {}",
                                 Shape::kMaxDimensions, shape.size()));
  }
  auto bytes = static_cast<std::int64_t>(size_of(dtype));
  std::int64_t count = 1;
  for (const std::int64_t extent : shape) {
    if (extent < 0) {
      throw UsageError(fmt::format("shape {} has a negative extent", to_string(shape)));
    }
    if (__builtin_mul_overflow(bytes, std::max<std::int64_t>(extent, 1), &bytes)) {
      throw UsageError(
          fmt::format("{}{} is larger than 2^63 bytes", to_string(dtype), to_string(shape)));
    }
    count *= extent;
  }
  return count;
}

}  // namespace

std::string detail::tensor_text(const Tensor& tensor) {
  const std::string text = to_string(tensor.dtype()) + to_string(tensor.shape());
  return tensor.name().empty() ? text : text + " " + quote(tensor.name());
}

std::string to_string(const Tensor& tensor) {
  const std::string text = detail::tensor_text(tensor);
  return tensor.device() == Device::cpu() ? text : text + " on " + to_string(tensor.device());
}

Tensor Tensor::zeros(Shape shape, DType dtype, const Device& device, const CallSite& site) {
  const Tensor like = wrap(nullptr, std::move(shape), dtype, Device::meta());
  return detail::driver_of(device).allocate(like, device, /*zeroed=*/true, site);
}

Tensor Tensor::wrap(void* memory, Shape shape, DType dtype, const Device& device,
                    std::shared_ptr<void> owner) {
  Tensor tensor;
  tensor.numel_ = count_elements(shape, dtype);
  tensor.shape_ = std::move(shape);
  tensor.dtype_ = dtype;
  tensor.device_ = device;
  if (device == Device::meta()) return tensor;

  if (memory == nullptr && tensor.numel_ > 0) {
    throw UsageError(fmt::format("cannot wrap a null pointer as {}", to_string(tensor)));
  }
  if (reinterpret_cast<std::uintptr_t>(memory) % size_of(dtype) != 0) {
    throw UsageError(fmt::format("cannot wrap {} as {}: it is not aligned to {} bytes", memory,
                                 to_string(tensor), size_of(dtype)));
  }
  tensor.data_ = memory;
  tensor.owner_ = std::move(owner);
  if (detail::is_virtual(device) && tensor.owner_ && tensor.numel_ > 0)
    device.driver->on_wrapped(tensor, tensor.owner_);
  return tensor;
}

void* Tensor::host_data(DType as, bool writable, Here site) const {
  if (device_.kind != Device::Kind::Cpu) detail::driver_of(device_).require_values(*this, site);
  if (as != dtype_) {
    throw UsageError(fmt::format("cannot read {} as {}", to_string(*this), to_string(as)));
  }
  if (writable && read_only_) {
    throw UsageError(fmt::format("{} wraps const memory; use values<const T>()", to_string(*this)));
  }
  return data_;
}

const std::string& Tensor::no_name() { return detail::never_destroyed<const std::string>(); }

Tensor Tensor::reshape(Shape shape) const {
  if (count_elements(shape, dtype_) != numel_) {
    throw UsageError(fmt::format("cannot reshape {} to {}", to_string(*this), to_string(shape)));
  }
  Tensor view = *this;
  view.shape_ = std::move(shape);
  return view;
}

Tensor Tensor::slice(std::int64_t begin, std::int64_t end) const {
  if (shape_.size() == 0 || begin < 0 || begin > end || end > shape_[0]) {
    throw UsageError(fmt::format("{} has no rows [{}, {})", to_string(*this), begin, end));
  }
  const std::int64_t row = numel_ == 0 ? 0 : numel_ / shape_[0];

  Tensor view = *this;
  view.shape_ = shape_.size() == 1 ? Shape(end - begin) : shape_.row().stacked(end - begin);
  view.numel_ = (end - begin) * row;
  if (data_ != nullptr) {
    view.data_ =
        static_cast<std::byte*>(data_) + static_cast<std::size_t>(begin * row) * size_of(dtype_);
  }
  return view;
}

std::vector<Tensor> Tensor::unbind() const {
  const Shape row = shape_.row();
  std::vector<Tensor> rows;
  rows.reserve(static_cast<std::size_t>(shape_[0]));
  for (std::int64_t i = 0; i < shape_[0]; ++i) rows.push_back(slice(i, i + 1).reshape(row));
  return rows;
}

Tensor Tensor::named(std::string name) const {
  if (name.size() > kMaxNameBytes) {
    throw UsageError(
        fmt::format("a tensor's name has at most {} bytes, not {}", kMaxNameBytes, name.size()));
  }
  Tensor view = *this;
  view.name_ = name.empty() ? nullptr : std::make_shared<const std::string>(std::move(name));
  if (detail::is_virtual(device_)) device_.driver->on_named(view);
  return view;
}

Tensor Tensor::to(const Device& device, const CallSite& site) const {
  if (device == device_) return *this;
  Tensor copy = detail::driver_of(device).allocate(*this, device, /*zeroed=*/false, site);
  copy.copy_from(*this, site);
  return copy;
}

Tensor Tensor::clone(const CallSite& site) const {
  Tensor copy = detail::driver_of(device_).allocate(*this, device_, /*zeroed=*/false, site);
  copy.copy_from(*this, site);
  return copy;
}

void Tensor::copy_from(const Tensor& source, const CallSite& site) const {
  const auto refuse = [&](std::string_view reason) {
    return UsageError(
        fmt::format("cannot copy {} into {}: {}", to_string(source), to_string(*this), reason));
  };
  if (source.shape_ != shape_ || source.dtype_ != dtype_) throw refuse("shape or dtype differs");
  if (read_only_) throw refuse("it wraps const memory");
  // Between Device::meta() and a GPU without values, a copy takes the time of one with the host.
  if (device_ == Device::meta() || source.device_ == Device::meta()) {
    if (detail::has_values(device_)) throw refuse("a meta tensor has no data");
    if (device_ == source.device_ || detail::has_values(source.device_)) return;
  }
  if (numel_ == 0 || (data_ == source.data_ && device_.driver == source.device_.driver)) return;
  if (device_.driver != source.device_.driver && detail::is_gpu(device_) &&
      detail::is_gpu(source.device_)) {
    // No driver reaches both GPUs.
    return copy_from(source.to(Device::cpu(), site), site);
  }
  detail::driver_of(detail::is_gpu(device_) ? device_ : source.device_).copy(*this, source, site);
}

Tensor detail::uninitialized(const Shape& shape, DType dtype, const Device& device,
                             const CallSite& site) {
  const Tensor like = Tensor::wrap(nullptr, shape, dtype, Device::meta());
  return driver_of(device).allocate(like, device, /*zeroed=*/false, site);
}

void detail::clear(const Tensor& tensor, const CallSite& site) {
  if (tensor.numel() > 0) driver_of(tensor.device()).clear(tensor, site);
}

bool detail::overlap(const Tensor& a, const Tensor& b) {
  if (a.numel() == 0 || b.numel() == 0 || a.data() == nullptr || b.data() == nullptr) return false;
  const auto a_begin = reinterpret_cast<std::uintptr_t>(a.data());
  const auto b_begin = reinterpret_cast<std::uintptr_t>(b.data());
  return a_begin < b_begin + b.bytes() && b_begin < a_begin + a.bytes();
}

bool detail::same_memory(const Tensor& a, const Tensor& b) {
  return overlap(a, b) && a.data() == b.data() && a.bytes() == b.bytes();
}

Tensor detail::flat(const Tensor& tensor) {
  return tensor.shape().size() == 1 ? tensor : tensor.reshape({tensor.numel()});
}

}  // namespace rankwise
