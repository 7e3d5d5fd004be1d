// Implements the safetensors header: an 8-byte length, and then JSON that is padded to a multiple
// of 8 bytes.

#include "checkpoint/safetensors.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <nlohmann/json.hpp>

#include "parameters/parts.hpp"
#include "rankwise/detail/helpers/helper_call.hpp"
#include "rankwise/errors.hpp"

namespace rankwise::train {

static_assert(std::endian::native == std::endian::little, "tensors are stored as they lie");

namespace {

const char* safetensors_code(DType dtype) {
  switch (dtype) {
    case DType::Bool:
      return "BOOL";
    case DType::Int8:
      return "I8";
    case DType::UInt8:
      return "U8";
    case DType::Int16:
      return "I16";
    case DType::Int32:
      return "I32";
    case DType::UInt32:
      return "U32";
    case DType::Int64:
      return "I64";
    case DType::UInt64:
      return "U64";
    case DType::Float16:
      return "F16";
    case DType::BFloat16:
      return "BF16";
    case DType::Float32:
      return "F32";
    case DType::Float64:
      return "F64";
    case DType::Float8E4M3:
      return "F8_E4M3";
    case DType::Float8E5M2:
      return "F8_E5M2";
  }
  throw UsageError("not a DType: " + to_string(dtype));
}

}  // namespace

std::string write_header(File& file, std::vector<TensorInfo>& infos, std::int64_t step) {
  constexpr std::size_t kReadersLimit = 100'000'000;

  std::ranges::stable_sort(infos, std::greater(),
                           [](const TensorInfo& info) { return size_of(info.dtype); });
  // Loaders that read the metadata require a "format", and "pt" means row-major.
  nlohmann::json header{{"__metadata__", {{"format", "pt"}, {"step", std::to_string(step)}}}};
  std::uint64_t offset = 0;
  for (const auto& [name, dtype, shape] : infos) {
    const std::uint64_t end = offset + numel_of(shape) * size_of(dtype);
    header[name] = {{"dtype", safetensors_code(dtype)},
                    {"shape", std::vector(shape.begin(), shape.end())},
                    {"data_offsets", {offset, end}}};
    offset = end;
  }
  std::string text = header.dump();
  text.resize((text.size() + 7) / 8 * 8, ' ');
  if (text.size() > kReadersLimit)
    fail_at(file.path(), "the tensors' names and shapes pass safetensors' limit of 100 MB");

  const std::uint64_t size = text.size();
  text.insert(0, detail::pack(std::span(&size, 1)));
  file.write(text);
  return text;
}

}  // namespace rankwise::train
