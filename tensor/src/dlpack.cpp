// Implements the export and import of both forms of DLPack tensor. Nothing here copies data, so an
// imported tensor must be contiguous.

#include "rankwise/dlpack.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <array>

#include "dlpack_versioned.hpp"
#include "rankwise/detail/cuda.hpp"
#include "rankwise/detail/tensor_support.hpp"

namespace rankwise {
namespace {

constexpr std::uint8_t kBoolCode = 6;  // This is kDLBool, which DLPack defines only from 0.8 on.
// These are kDLFloat8_e4m3fn and kDLFloat8_e5m2, which it defines from 1.1 on.
constexpr std::uint8_t kFloat8E4M3Code = 10;
constexpr std::uint8_t kFloat8E5M2Code = 12;
constexpr std::uint64_t kReadOnlyFlag = 1;
constexpr std::uint32_t kMajorVersion = 1;

struct TypeCode {
  DType dtype;
  std::uint8_t code;
};

constexpr std::array<TypeCode, detail::kDTypeCount> kTypeCodes{
    {{DType::Bool, kBoolCode},
     {DType::Int8, kDLInt},
     {DType::UInt8, kDLUInt},
     {DType::Int16, kDLInt},
     {DType::Int32, kDLInt},
     {DType::UInt32, kDLUInt},
     {DType::Int64, kDLInt},
     {DType::UInt64, kDLUInt},
     {DType::Float16, kDLFloat},
     {DType::BFloat16, kDLBfloat},
     {DType::Float32, kDLFloat},
     {DType::Float64, kDLFloat},
     {DType::Float8E4M3, kFloat8E4M3Code},
     {DType::Float8E5M2, kFloat8E5M2Code}}};

DType import_dtype(DLDataType type) {
  for (const auto [dtype, code] : kTypeCodes) {
    if (type.code == code && type.bits == 8 * size_of(dtype) && type.lanes == 1) return dtype;
  }
  throw UsageError(fmt::format("DLPack type (code {}, {} bits, {} lanes) has no dtype in Rankwise",
                               type.code, type.bits, type.lanes));
}

Device import_device(DLDevice device) {
  if (device.device_type == kDLCPU || device.device_type == kDLCUDAHost) return Device::cpu();
  // DLPack gives managed memory the index 0, whichever GPU uses it, and all GPUs can reach it.
  if (device.device_type == kDLCUDAManaged && device.device_id == 0 && cuda_device_count() > 0)
    return Device::cuda(detail::cuda().current_device());
  if (device.device_type == kDLCUDA || device.device_type == kDLCUDAManaged) {
    return Device::cuda(device.device_id);
  }
  throw UsageError(fmt::format("DLPack device type {} is neither the host nor CUDA",
                               static_cast<int>(device.device_type)));
}

std::vector<std::int64_t> dense_strides(const Shape& shape) {
  std::vector<std::int64_t> strides(shape.size(), 1);
  for (std::size_t i = shape.size(); i > 1; --i) strides[i - 2] = strides[i - 1] * shape[i - 1];
  return strides;
}

void require_contiguous(const Tensor& tensor, std::span<const std::int64_t> strides) {
  const std::vector<std::int64_t> dense = dense_strides(tensor.shape());
  for (std::size_t i = 0; i < strides.size(); ++i) {
    // The stride does not matter in an empty tensor, or in a dimension of extent 1.
    if (tensor.numel() > 0 && tensor.shape()[i] > 1 && strides[i] != dense[i]) {
      throw UsageError(fmt::format("{} with strides [{}] is not contiguous; pass a contiguous copy",
                                   to_string(tensor), fmt::join(strides, ", ")));
    }
  }
}

/// Owns everything that an exported struct points to, until its deleter runs.
template <class Managed>
struct DlpackContext {
  Tensor tensor;
  std::vector<std::int64_t> shape;
  std::vector<std::int64_t> strides;
  Managed managed{.dl_tensor = {.device = {kDLCPU}}};
};

template <class Managed>
Managed* export_tensor(const Tensor& tensor) {
  if (tensor.device() == Device::meta()) {
    throw UsageError(
        fmt::format("cannot export {} through DLPack: it has no memory", to_string(tensor)));
  }
  if (detail::is_virtual(tensor.device())) {
    throw UsageError(fmt::format(
        "cannot export {} through DLPack: it has no virtual GPUs; export a copy on the host",
        to_string(tensor)));
  }
  const Shape& shape = tensor.shape();
  auto* context =
      new DlpackContext<Managed>{tensor, {shape.begin(), shape.end()}, dense_strides(shape)};
  context->managed.manager_ctx = context;
  context->managed.deleter = [](Managed* self) {
    delete static_cast<DlpackContext<Managed>*>(self->manager_ctx);
  };
  DLTensor& exported = context->managed.dl_tensor;
  exported.data = tensor.data();
  exported.device = {tensor.device() == Device::cpu() ? kDLCPU : kDLCUDA, tensor.device().index};
  exported.ndim = static_cast<int>(shape.size());
  exported.dtype = {std::ranges::find(kTypeCodes, tensor.dtype(), &TypeCode::dtype)->code,
                    static_cast<std::uint8_t>(8 * size_of(tensor.dtype())), 1};
  exported.shape = context->shape.data();
  exported.strides = context->strides.data();
  return &context->managed;
}

/// Returns a tensor that borrows the memory, or throws if Rankwise cannot express it.
Tensor borrow_dlpack(const DLTensor& source) {
  const auto dimensions = static_cast<std::size_t>(source.ndim);
  if (dimensions > Shape::kMaxDimensions || (dimensions > 0 && source.shape == nullptr)) {
    throw UsageError(fmt::format("DLPack tensor has no valid shape of {} dimensions", source.ndim));
  }
  void* memory =
      source.data == nullptr ? nullptr : static_cast<std::byte*>(source.data) + source.byte_offset;
  Tensor borrowed =
      Tensor::wrap(memory, std::vector<std::int64_t>(source.shape, source.shape + dimensions),
                   import_dtype(source.dtype), import_device(source.device));
  if (source.strides != nullptr) require_contiguous(borrowed, {source.strides, dimensions});
  return borrowed;
}

template <class Managed>
Tensor import_tensor(Managed* managed, bool read_only) {
  const Tensor view = borrow_dlpack(managed->dl_tensor);
  const std::shared_ptr<Managed> owner(managed, [](Managed* self) {
    if (self->deleter != nullptr) self->deleter(self);
  });
  const auto wrap = [&](auto* memory) {
    return Tensor::wrap(memory, view.shape(), view.dtype(), view.device(), owner);
  };
  return read_only ? wrap(static_cast<const void*>(view.data())) : wrap(view.data());
}

}  // namespace

DLManagedTensorVersioned* to_dlpack_versioned(const Tensor& tensor) {
  auto* managed = export_tensor<DLManagedTensorVersioned>(tensor);
  managed->version = {kMajorVersion, detail::is_float8(tensor.dtype()) ? 1U : 0U};
  managed->flags = tensor.read_only() ? kReadOnlyFlag : 0;
  return managed;
}

DLManagedTensor* to_dlpack(const Tensor& tensor) {
  if (tensor.read_only()) {
    throw UsageError(fmt::format(
        "cannot export {} through DLPack 0.x: it has no writable memory; use to_dlpack_versioned",
        to_string(tensor)));
  }
  return export_tensor<DLManagedTensor>(tensor);
}

Tensor from_dlpack(DLManagedTensorVersioned* managed) {
  if (managed == nullptr) throw UsageError("from_dlpack was given a null pointer");
  if (managed->version.major != kMajorVersion) {
    throw UsageError(fmt::format("the tensor is of DLPack {}.{}, and Rankwise knows only {}.x",
                                 managed->version.major, managed->version.minor, kMajorVersion));
  }
  return import_tensor(managed, (managed->flags & kReadOnlyFlag) != 0);
}

Tensor from_dlpack(DLManagedTensor* managed) {
  if (managed == nullptr) throw UsageError("from_dlpack was given a null pointer");
  return import_tensor(managed, false);
}

}  // namespace rankwise
